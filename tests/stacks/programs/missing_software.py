"""Each thread dies for the lack of some GPU software. An error that the program survives leaves no finding."""

import contextlib
import ctypes
import threading

import apex
import torch

torch.ones(1, device="cuda")
with contextlib.suppress(ImportError):
    import tinycudann  # noqa: F401


def dies(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


@dies
def lacks_a_module():
    import flash_attn.ops.triton.layer_norm  # noqa: F401 # finding: unsupported


@dies
def lacks_a_class():
    from apex.optimizers import FusedMixedPrecisionLamb  # noqa: F401 # finding: unsupported


@dies
def lacks_an_attribute():
    apex.amp.half_function_typo()  # finding: unsupported


@dies
def rewords():
    try:
        import nvdiffrast.torch  # noqa: F401 # finding: unsupported
    except ImportError:
        raise RuntimeError("Please install the renderer.")  # noqa: B904


@dies
def only_tells():
    raise ImportError("This model needs `pip install mamba-ssm`.")  # finding: unsupported


print("finished")
ctypes.CDLL("libcudart.so.7")  # finding: unsupported
