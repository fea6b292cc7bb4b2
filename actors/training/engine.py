"""DeepSpeed behind a small interface. No other module touches its engine, or its internals."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from torch import Tensor, nn

from actors.config import TrainerConfig
from actors.errors import Damaged, InputError
from actors.models.deferred import settle
from actors.models.placement import default_device, resolve_dtype
from actors.rendezvous import World
from actors.training.offloading import Offloader
from actors.training.shards import MOMENTS, WEIGHTS, PendingSave, Slice
from actors.training.world import join

# This op serves inference only, and compiling it at the first start takes most of a minute.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def weights_dtype(config: TrainerConfig) -> torch.dtype:
    """ZeRO keeps fp32 copies of half-precision weights. Without it, they stay fp32 and autocast."""
    return resolve_dtype(config.dtype) if config.zero_stage else torch.float32


def runs_here(config: TrainerConfig) -> bool:
    """False for fp16 on a device that has no instructions for it."""
    wants_fp16 = resolve_dtype(config.dtype) == torch.float16
    return not wants_fp16 or bool(deepspeed.get_accelerator().is_fp16_supported())


def deepspeed_config(config: TrainerConfig, ranks: int = 1) -> dict[str, Any]:
    dtype = resolve_dtype(config.dtype)
    # The default bucket holds 500M elements, whatever the model.
    zero: dict[str, Any] = {"stage": config.zero_stage, "reduce_bucket_size": 2**25}
    if config.zero_stage == 2:  # Stage 3 overlaps by default, and stage 1 must not.
        zero["overlap_comm"] = ranks > 1 and torch.cuda.is_available()
    if config.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu"}
    if config.offload == "parameters":
        zero["offload_param"] = {"device": "cpu"}
    settings: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.max_grad_norm,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "steps_per_print": 2**62,
    }
    if dtype != weights_dtype(config):
        settings["torch_autocast"] = {"enabled": True, "dtype": str(dtype).removeprefix("torch.")}
    elif dtype == torch.bfloat16:
        settings["bf16"] = {"enabled": True, "check_grad_overflow": True}
    elif dtype == torch.float16:
        settings["fp16"] = {"enabled": True, "initial_scale_power": 12}
    # At stage 1 this would bring in another optimizer, which keeps whole fp32 gradients.
    if config.zero_stage >= 2 and dtype != torch.float32:
        settings["data_types"] = {"grad_accum_dtype": "fp32"}
    return _merged(settings, config.deepspeed)


def check_settings(role: str, config: TrainerConfig) -> None:
    """Refuse what DeepSpeed would, among the settings that are passed through to it."""
    try:
        deepspeed.DeepSpeedConfig(deepspeed_config(config))
    except (ValueError, AssertionError) as error:
        reason = " ".join(str(error).partition(" [type=")[0].split())
        raise InputError(f"{role}.deepspeed: {reason}. Correct or remove that setting") from None


def _merged(base: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _merged(base.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in extra.items()
    }


class _Sharding(deepspeed.zero.Init):  # type: ignore[misc]
    """Reads, broadcasts and shards one weight at a time, so that no rank holds the whole model."""

    def _convert_to_zero_parameters(self, parameters: Iterable[Tensor], **options: Any) -> None:
        for parameter in parameters:
            settle(parameter, self.local_device, read=self.rank == 0)
            super()._convert_to_zero_parameters([parameter], **options)


class NonFiniteGradient(ArithmeticError):
    """The step was refused, and the weights are as they were."""


class TrainingEngine:
    """A model and its AdamW optimizer, on one rank. All ranks must make the same calls."""

    def __init__(
        self, model: nn.Module, groups: list[dict[str, Any]], config: TrainerConfig, world: World
    ) -> None:
        """`groups` are the optimizer's parameter groups, each with its peak `lr`."""
        join(world, config.timeout)
        self.world = world
        self.device = default_device()
        self._stage = config.zero_stage
        self._scales_loss = resolve_dtype(config.dtype) == torch.float16
        self._offloader = Offloader()
        self._saves: WeakSet[PendingSave] = WeakSet()
        self._trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.shapes = {name: tuple(p.shape) for name, p in self._trained.items()}
        """Of the parameters that train, before sharding."""
        settings = deepspeed_config(config, world.size)
        deepspeed.init_distributed(dist.get_backend())
        if self._stage == 3:
            _Sharding(
                module=model,
                config_dict_or_path=settings,
                dtype=weights_dtype(config),
                remote_device="cpu" if config.offload == "parameters" else None,
            )
        else:
            for parameter in model.parameters():
                settle(parameter, self.device)
        for buffer in model.buffers():
            buffer.data = buffer.data.to(self.device)
        self._adam = torch.optim.AdamW(
            [group | {"peak_lr": group["lr"]} for group in groups],
            betas=(config.betas[0], config.betas[1]),
            eps=config.eps,
            fused=True,
        )
        self._engine, self._optimizer, _, _ = deepspeed.initialize(
            model=model, optimizer=self._adam, config=settings, dist_init_required=False
        )
        self._engine.train()
        if self._stage == 0:
            self._engine.enable_backward_allreduce = False  # See `_step_plain`.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.wake()
        return self._engine(*args, **kwargs)

    def sparingly(self, *args: Any) -> Any:
        """A forward pass for which ZeRO 3 gathers no weight ahead of its use."""
        if self._stage == 3:
            # It prefetches, by default up to 1B parameters, once it has traced the modules' order.
            coordinator = self._optimizer.parameter_offload.get_param_coordinator()
            if not coordinator.is_invalid_trace():
                coordinator._invalidate_trace()
        return self(*args)

    def backward(self, loss: Tensor) -> None:
        """Add to the gradient of a loss that is the sum over all ranks and micro-batches."""
        self._engine.backward(loss * self.world.size, scale_wrt_gas=False)  # Ranks are averaged.

    @property
    def parameter_groups(self) -> list[dict[str, Any]]:
        return self._adam.param_groups

    def step(self, lr_scale: float) -> float:
        """Apply the gradient, and return its norm: NaN if fp16 overflowed and nothing changed."""
        self._detach_saves()
        for group in self._adam.param_groups:
            group["lr"] = group["peak_lr"] * lr_scale
        norm = self._step_plain() if self._stage == 0 else self._step_sharded()
        if math.isfinite(norm):
            return norm
        if self._scales_loss:
            return math.nan
        raise NonFiniteGradient

    def _step_sharded(self) -> float:
        self._engine.step()
        applied = self._engine.was_step_applied()
        return float(self._engine.get_global_grad_norm()) if applied else math.nan

    def _step_plain(self) -> float:
        # Without ZeRO, DeepSpeed neither reports the norm nor looks at it. So the gradients are
        # reduced here, where it can be seen, and not again inside step().
        if self.world.size > 1:
            self._engine.buffered_allreduce_fallback()
        gradients = [p.grad for p in self._engine.parameters() if p.grad is not None]
        scaler = self._engine.torch_autocast_z0_gradscaler
        norm = float(nn.utils.get_total_norm(gradients)) / (scaler.get_scale() if scaler else 1)
        if math.isfinite(norm) or self._scales_loss:
            self._engine.step()
        else:
            self._engine.zero_grad()
        return norm

    def most(self, number: int) -> int:
        """The largest of the ranks' numbers."""
        value = torch.tensor(number, device=self.device)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return int(value)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The first rank's."""
        dist.broadcast(tensor, 0)
        return tensor

    @contextmanager
    def gathered(self, parameters: Sequence[nn.Parameter]) -> Iterator[None]:
        """Make ZeRO 3's shards whole, for reading."""
        self.wake()
        with deepspeed.zero.GatheredParameters(list(parameters), enabled=self._stage == 3):
            yield

    def held(self, part: str) -> dict[str, Slice]:
        """This rank's slices of the fp32 weights, or of one of Adam's moments. They are views."""
        self.wake()
        slices = {}
        for name, parameter in self._trained.items():
            start, master, at = self._locate(parameter)
            state = master if part == WEIGHTS else self._moments(master)[part]
            values = state.detach().view(-1)[at.start : at.stop]
            slices[name] = Slice(self.shapes[name], start, values)
        return slices

    def _moments(self, master: Tensor) -> dict[str, Tensor]:
        """Adam makes them at its first step, and a resume needs them before."""
        state: dict[str, Tensor] = self._adam.state[master]
        if not state:
            state |= {moment: torch.zeros_like(master) for moment in MOMENTS}
            state["step"] = torch.zeros((), device=master.device)
        return state

    def _locate(self, parameter: Any) -> tuple[int, Tensor, range]:
        """Where this rank's slice starts in the parameter; the master that holds it, and where."""
        if self._stage == 0:
            return 0, parameter, range(parameter.numel())
        if self._stage == 3:
            group, at, size = self._optimizer.grad_position[self._optimizer.get_param_id(parameter)]
            own = range(parameter.ds_numel)[self.world.rank * size :][:size]  # Without padding.
            return own.start, self._masters[group], range(at, at + len(own))
        if (fragment := parameter._hp_mapping) is None:
            return 0, self._masters[0], range(0)
        place = fragment.hp_fragment_address
        at = range(place.start, place.start + place.numel)
        return fragment.lp_fragment_address.start, self._masters[fragment.param_group_index], at

    @property
    def _masters(self) -> list[Tensor]:
        """The fp32 tensors that Adam updates."""
        if self._stage == 0:
            return list(self._trained.values())
        if self._stage == 3:
            return list(self._optimizer.fp32_partitioned_groups_flat)
        if isinstance(self._optimizer, BF16_Optimizer):  # Stage 1, if fp32 sums are passed through.
            return list(self._optimizer.fp32_groups_flat_partition)
        return list(self._optimizer.single_partition_of_fp32_groups)

    def begin_save(self, more: dict[str, dict[str, Slice]]) -> PendingSave:
        """The slices that this rank owns, and `more` parts. It lasts through later updates."""
        moments = MOMENTS if self.counters["updates"] else ()
        parts = {part: self.held(part) for part in (WEIGHTS, *moments)}
        if self._stage == 0:  # Every rank holds everything, so they divide the writing.
            for slices in parts.values():
                for name, whole in slices.items():
                    slices[name] = whole.share(self.world.rank, self.world.size)
        save = PendingSave(parts | more)
        self._saves.add(save)
        return save

    def _detach_saves(self) -> None:
        for save in self._saves:
            save.detach()

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """For writing into what is `held`. If one rank finds damage, all raise it."""
        self.wake()
        self._detach_saves()
        damage, everywhere = None, [None] * self.world.size
        try:
            yield
        except Damaged as error:
            damage = str(error)
        dist.all_gather_object(everywhere, damage)
        if found := next(filter(None, everywhere), None):
            raise Damaged(found)
        if self._stage == 3:
            self._engine.empty_partition_cache()
            for group in range(len(self._masters)):
                self._optimizer._reassign_or_swap_out_partitioned_parameters(group)
            self._optimizer.checkpoint_event_epilogue()
        elif self._stage:
            self._optimizer.update_lp_params()

    @property
    def counters(self) -> dict[str, Any]:
        """The optimizer's state apart from its tensors."""
        self.wake()
        updates = max((int(state["step"]) for state in self._adam.state.values()), default=0)
        return {"updates": updates, "loss_scale": self._loss_scale_state()}

    @counters.setter
    def counters(self, counters: dict[str, Any]) -> None:
        for state in self._adam.state.values():
            state["step"].fill_(counters["updates"])
        saved, own = counters["loss_scale"], self._loss_scale_state()
        if saved.keys() != own.keys() or not saved:
            return  # The precision or the stage changed, and the scale finds its level again.
        if self._stage == 0:
            self._engine.torch_autocast_z0_gradscaler.load_state_dict(saved)
        else:
            vars(self._optimizer.loss_scaler).update(saved)

    def _loss_scale_state(self) -> dict[str, Any]:
        if not self._scales_loss:
            return {}
        if self._stage == 0:
            return dict(self._engine.torch_autocast_z0_gradscaler.state_dict())
        moving = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
        return {k: v for k, v in vars(self._optimizer.loss_scaler).items() if k in moving}

    def sleep(self) -> None:
        """Leave the GPU to another role, until `wake` or the next use.

        DeepSpeed's `offload_states` would not do: it leaves LoRA's frozen weights behind, and under
        ZeRO 3 it refuses every optimizer but its own.
        """
        self._detach_saves()
        if self._stage == 3 and not self._offloader:
            self._engine.empty_partition_cache()
        self._offloader.offload(self._tensors(), self.device)
        torch.cuda.empty_cache()

    def wake(self) -> None:
        self._offloader.restore()

    def _tensors(self) -> Iterator[Tensor]:
        """All that is large and lasts from one step to the next."""
        for parameter in self._engine.module.parameters():
            yield getattr(parameter, "ds_tensor", parameter)
        for state in self._adam.state.values():
            yield from (state[moment] for moment in MOMENTS)
        yield from self._masters
        if self._stage == 3:
            yield from self._optimizer.grad_partitions_flat_buffers.values()
            buckets = self._optimizer.ipg_buckets.values()
            yield from (bucket.buffer for bucket in buckets if bucket.buffer is not None)
