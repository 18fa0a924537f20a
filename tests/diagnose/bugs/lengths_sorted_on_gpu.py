# kind: must-be-on-cpu
# after: https://github.com/allanj/ner_incomplete_annotation/issues/8

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, batch_first=True)

    def forward(self, words, lengths):
        ordered, order = lengths.sort(0, descending=True)
        packed = nn.utils.rnn.pack_padded_sequence(words[order], ordered, True)  # cause
        return self.lstm(packed)


batch = torch.randn(3, 5, 4), torch.tensor([2, 5, 3])
Encoder().cuda()(*[part.cuda() for part in batch])
