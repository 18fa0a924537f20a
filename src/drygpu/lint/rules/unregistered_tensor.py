"""A tensor in a plain attribute of a module, which stays behind when the module moves."""

from __future__ import annotations

from drygpu.lint.flow.events import Mismatch
from drygpu.lint.flow.placed import Tensor
from drygpu.lint.rule import Clean, Faulty, Rule


class UnregisteredTensor(Rule):
    kind = "unregistered-tensor"
    examples = (
        Faulty(
            """
            class Normalise(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.mean = torch.tensor([0.4, 0.5, 0.6]).view(1, 3)  # <-

                def forward(self, x):
                    return x - self.mean

            Normalise().cuda()(torch.ones(2, 3, device="cuda"))
            """
        ),
        Faulty(
            """
            class Mixture(nn.Module):
                def __init__(self, count):
                    super().__init__()
                    self.weights = [nn.Parameter(torch.ones(4)) for _ in range(count)]  # <-

                def forward(self, x):
                    return sum(x * weight for weight in self.weights)
            """
        ),
        Clean(
            """
            class Careful(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.scale = torch.tensor(2.0)
                    self.order = torch.randperm(4)
                    self.shift = torch.ones(4)

                def forward(self, x):
                    return x[:, self.order] * self.scale + self.shift.to(x.device)
            """
        ),
        Clean(
            """
            class Followed(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.shift = torch.ones(4)

                def _apply(self, fn):
                    self.shift = fn(self.shift)
                    return super()._apply(fn)

                def forward(self, x):
                    return x + self.shift
            """
        ),
    )

    def on_mismatch(self, mismatch: Mismatch) -> None:
        origin = mismatch.origin
        if not (origin and origin.holder):
            return
        module, name, site = origin.holder
        held = module.attributes.get(name)
        if isinstance(held, Tensor):
            fix = f'Use self.register_buffer("{name}", ...), with persistent=False to keep it out of checkpoints.'
            fix += " A buffer also follows the module's dtype, as in .half()."
        else:
            fix = "Hold parameters in nn.ParameterList or nn.ParameterDict, and register other tensors as buffers."
        self.report(
            site,
            f"self.{name} {mismatch.summary}. It is neither a parameter nor a buffer, so .to() misses it.",
            fix,
            crash=mismatch.site,
            related={"the module is moved here": None if self.it.alone else module.noted("moved")},
            group=site.function(),
        )
