"""`--accelerate_config`, up to the point where the ranks would start."""

import os
from pathlib import Path

import pytest
import trl

from burnish import InputError, Parallel, SFTConfig
from burnish.cli.accelerate_config import AccelerateArguments, with_accelerate_config
from burnish.cli.launching import LaunchArguments
from burnish.cli.parser import fill, read_command_line

TRLS = Path(trl.__file__).with_name("accelerate_configs")
SHARDED, KEPT = Parallel(shard=True), Parallel(shard=True, reshard_after_forward=False)
NAMED = {"single_gpu": Parallel(), "multi_gpu": Parallel(), "fsdp1": SHARDED, "fsdp2": SHARDED}
NAMED |= {"zero1": KEPT, "zero2": KEPT, "zero3": SHARDED}


@pytest.fixture(autouse=True)
def _four_gpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)


def read(name, *flags):
    settings, variables = with_accelerate_config(*read_command_line(["--accelerate_config", str(name), *flags]))
    launch, args, _ = fill((LaunchArguments, SFTConfig, AccelerateArguments), settings)
    return launch.num_processes, args.parallelism, variables


@pytest.mark.parametrize("name", sorted(path.stem for path in TRLS.glob("*.yaml")))
def test_each_of_trls_names_means_what_its_file_says_on_the_gpus_at_hand(name):
    assert read(name) == (1 if name == "single_gpu" else 4, NAMED[name], {})
    assert read(TRLS / f"{name}.yaml") == (1 if name == "single_gpu" else 8, NAMED[name], {})


def test_a_file_gives_gpus_and_sizes_and_flags_override_it():
    Path("a.yaml").write_text(
        "distributed_type: FSDP\nnum_processes: 4\ngpu_ids: 0,2\nfsdp_config:\n  fsdp_offload_params: true\n"
        "parallelism_config:\n  parallelism_config_dp_shard_size: 2\n  parallelism_config_cp_comm_strategy: alltoall\n"
    )
    expected = Parallel(shard=True, cpu_offload=True), {"CUDA_VISIBLE_DEVICES": "0,2"}
    assert read("a.yaml", "--num_processes", "2") == (2, *expected)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("distributed_type: XLA", "distributed_type='XLA' is not valid"),
        ("distributed_type: MULTI_GPU\nfp8_config: {backend: TE}", "fp8_config is not supported"),
        ("distributed_type: MULTI_GPU\nnum_machines: 2", "torchrun"),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stag: 3}", "zero_stag=3 is not supported"),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {gradient_clipping: 2}", "max_grad_norm is 1.0"),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_ofload: true}", "fsdp_ofload"),
        ("distributed_type: FSDP\nfsdp_config: full_shard", "indented lines"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(text, complaint):
    Path("a.yaml").write_text(text)
    with pytest.raises(InputError, match=complaint):
        read("a.yaml")


def test_a_name_that_is_neither_lists_the_names():
    with pytest.raises(InputError, match=r"zero4 is not a file.*zero3"):
        read("zero4")
