"""`rank_probe.py OUTPUT_DIRECTORY FLAGS` runs `vldac.py FLAGS`, and then every rank saves its own weights."""

import sys
from unittest import mock

import torch

import vldac
import vldac_lib as lib


def main():
    output_directory, *flags = sys.argv[1:]
    with mock.patch.object(lib, "make_learner", wraps=lib.make_learner) as make_learner:
        vldac.main(flags)
    _, policy = make_learner.call_args.args
    weights = {"adapters": policy.lora.state_dict(), "value": policy.value_head.state_dict()}
    torch.save(weights, f"{output_directory}/weights-{policy.runtime.process_group.rank}.pt")


if __name__ == "__main__":
    lib.run_command(main)
