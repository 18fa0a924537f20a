# kind: factory-without-device

import torch


def spectrum(wave):
    return torch.stft(
        wave,
        n_fft=16,
        window=torch.hann_window(16),  # cause
        return_complex=True,
    )


spectrum(torch.randn(2, 64).cuda())
