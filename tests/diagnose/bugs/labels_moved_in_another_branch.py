# kind: input-not-moved
import torch

gpu = 0
model = torch.nn.Linear(4, 3).cuda(gpu)
for step, (rows, labels) in enumerate([(torch.randn(2, 4), torch.tensor([0, 2]))]):
    if gpu is not None:
        rows = rows.cuda(gpu)
    elif torch.cuda.is_available():  # cause
        labels = labels.cuda()
    print(step, torch.nn.functional.cross_entropy(model(rows), labels))
