"""Times `pull` beside torch.distributed on gloo, for real models.

    python benchmarks/weights.py [--models gpt2] [--cases whole] [--rounds 7]

whole       One trainer and one worker. gloo broadcasts tensor by tensor.
resharded   Two FSDP trainers and two tensor-parallel workers. For gloo, the trainers gather each
            tensor, one broadcasts it, and each worker copies its slice.

Tied tensors move once for every contender. The ranks run in a network with only loopback.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import tensorweir as tw
from moe_layers import race, verdict
from processes import isolate

MODELS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
CASES = {"whole": (1, 2.0), "resharded": (2, 3.0)}
"""The ranks on each side, and the target."""
WAYS = {"in place": (False, "shm"), "copy=True": (True, "shm"), "in place, tcp": (False, "tcp")}
SPLIT_DIMS = {
    0: ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "c_proj.w", "wte", "embed", "head"),
    1: ("o_proj", "down_proj", "c_attn.w", "c_fc.w"),
}
"""As Megatron divides these models. gpt2 stores its matrices transposed."""

State = dict[str, torch.Tensor]


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def tensor_parallel(name: str, whole: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    dims = [dim for dim, parts in SPLIT_DIMS.items() if any(part in name for part in parts)]
    placement = Shard(dims[0]) if dims else Replicate()
    return distribute_tensor(whole, mesh, [placement], src_data_rank=None)


def through_gloo(state: State, is_trainer: bool, side: int) -> Callable[[], object]:
    """`state` has no tied tensors."""
    if side == 1:
        return lambda: [dist.broadcast(tensor, 0) for tensor in state.values()]
    group = dist.new_group([0, *range(side, 2 * side)])
    if is_trainer:

        def send() -> None:
            for tensor in state.values():
                whole = tensor.full_tensor()
                if dist.get_rank() == 0:
                    dist.broadcast(whole, 0, group)

        return send
    buffer = torch.empty(max(it.nbytes for it in state.values()), dtype=torch.uint8)

    def receive() -> None:
        for tensor in state.values():
            whole = buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            dist.broadcast(whole, 0, group)
            if (placement := tensor.placements[0]).is_shard():
                whole = whole.chunk(side, placement.dim)[dist.get_rank() - side]
            tensor.to_local().copy_(whole)

    return receive


@torch.no_grad()
def as_rank(
    rank: int, model: torch.nn.Module, label: str, case: str, rounds: int, store: str
) -> None:
    side, target = CASES[case]
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2 * side)
    is_trainer = rank < side
    first_names: dict[int, str] = {}
    loaded = model.state_dict()
    ties = {name: first_names.setdefault(it.data_ptr(), name) for name, it in loaded.items()}
    distinct = {name: loaded[name].clone() for name in first_names.values()}
    nbytes = sum(tensor.nbytes for tensor in distinct.values())
    if side > 1:
        mesh = dist.init_device_mesh("cpu", (2, side), mesh_dim_names=("side", "rank"))["rank"]
        sharded = fully_shard(model, mesh=mesh).state_dict() if is_trainer else {}
        distinct = {
            name: sharded[name] if is_trainer else tensor_parallel(name, tensor, mesh)
            for name, tensor in distinct.items()
        }
    state = {name: distinct[first] for name, first in ties.items()}

    runs, updates = {"gloo": through_gloo(distinct, is_trainer, side)}, {}
    for way, (copy, path) in WAYS.items():
        engine = tw.Engine(transports=[path])
        published = tw.torch.publish(engine, state if is_trainer else {}, copy=copy)
        manifests = [None] * 2 * side
        dist.all_gather_object(manifests, published.manifest)

        def pull(engine: tw.Engine = engine, manifests: list = manifests[:side]) -> None:
            if not is_trainer:
                tw.torch.pull(engine, manifests, state).wait()

        def update(published: tw.torch.Published = published) -> None:
            with published.updating():
                pass

        runs[way], updates[way] = pull, update

    expected = [local(tensor).clone() for tensor in distinct.values()]
    for name, run in runs.items():
        for tensor in [] if is_trainer else distinct.values():
            local(tensor).zero_()
        run()
        if not all(map(torch.equal, map(local, distinct.values()), expected)):
            raise AssertionError(f"{name} delivered wrong weights")
    seconds, update_seconds = race(runs, rounds), race(updates, 3)
    if rank == 0:
        print(f"{label}, {case}: {len(state)} tensors, {nbytes / 1e6:.0f} MB")
        print(f"  {'gloo':14} {seconds['gloo'] * 1e3:7.1f} ms")
        for way in WAYS:
            ratio = verdict(seconds["gloo"] / seconds[way], target)
            update_ms = update_seconds[way] * 1e3
            print(f"  {way:14} {seconds[way] * 1e3:7.1f} ms {ratio}, update {update_ms:.1f} ms")
    dist.destroy_process_group()


def main() -> None:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=raw)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folders", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folders is None:
        from huggingface_hub import snapshot_download

        files = ["config.json", "model.safetensors"]
        folders = [snapshot_download(MODELS[it], allow_patterns=files) for it in options.models]
        sys.orig_argv += ["--folders", *folders]
    isolate()
    import transformers

    transformers.logging.disable_progress_bar()
    for label, folder in zip(options.models, options.folders, strict=True):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        for case in options.cases:
            with tempfile.TemporaryDirectory() as scratch:
                arguments = model, label, case, options.rounds, f"{scratch}/store"
                torch.multiprocessing.start_processes(
                    as_rank, arguments, nprocs=2 * CASES[case][0], start_method="fork"
                )


if __name__ == "__main__":
    main()
