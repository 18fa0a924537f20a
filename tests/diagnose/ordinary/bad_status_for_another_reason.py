import sys
import traceback

import torch


def main():
    try:
        torch.ones(2) + torch.ones(2).cuda()
    except RuntimeError:
        traceback.print_exc()
    return 1


sys.exit(main())
