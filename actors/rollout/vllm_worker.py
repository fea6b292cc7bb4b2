"""What runs inside vLLM's workers. `vllm_reload` and `vllm_lora` do the work on the model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

from actors.models.lora import Adapter
from actors.rollout.outline import Outline
from actors.rollout.pages import discard
from actors.rollout.vllm_lora import AdapterSlot
from actors.rollout.vllm_reload import Reload
from actors.weight_sync.channel_info import ChannelInfo, SyncFailed
from actors.weight_sync.receiver import WeightReceiver


@dataclass
class Members(WeightTransferInitInfo):  # type: ignore[misc]
    members: list[tuple[dict[str, Any], int]]
    """By tensor-parallel rank: its ChannelInfo as a dict, and its number on that channel."""


@dataclass
class Version(WeightTransferUpdateInfo):  # type: ignore[misc]
    version: int
    needs_base: bool
    merge: bool


class Transfer(WeightTransferEngine):  # type: ignore[misc]
    """Parley's channels as a vLLM backend. vLLM's own need CUDA, and have no checksums."""

    init_info_cls = Members
    update_info_cls = Version

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.failure: str | None = None
        self.adapters: dict[str, Adapter] = {}
        """Those that have just come, unless they were merged."""
        self._reload: Reload | None = None
        self._receiver = WeightReceiver()

    def init_transfer_engine(self, init_info: Members) -> None:
        fields, member = init_info.members[get_tensor_model_parallel_rank()]
        self._receiver.connect(ChannelInfo(**fields), member)

    def start_weight_update(self) -> None:
        self.failure, self.adapters, self._reload = None, {}, None

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The inherited method ends by synchronising the accelerator, which a CPU does not have.
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def receive_weights(self, update_info: Version) -> None:
        # A failure is kept, not raised, so that the reload is finished and can be tried again.
        try:
            weights = self._receiver.receive(update_info.version, update_info.needs_base)
            if weights.base:
                self._reload = Reload(self.model, self.model_config)
                self._reload.load(weights.as_saved(update_info.merge))
            if not update_info.merge:
                self.adapters = weights.adapters
        except SyncFailed as failure:
            self.failure = str(failure)
            self._receiver.close()

    def finish_weight_update(self) -> None:
        if self._reload:
            self._reload.finish()

    def shutdown(self) -> None:
        self._receiver.close()


WeightTransferEngineFactory.register_engine("parley", Transfer)


class Extension:
    """Methods that vLLM mixes into its worker class."""

    device: torch.device
    model_runner: Any
    vllm_config: Any
    weight_transfer_engine: Transfer
    adapter_slot: AdapterSlot

    def shape_logits(self, vocab_size: int, temperature: float) -> None:
        """Mask the rows that no token has, and apply the temperature, before vLLM samples.

        Its raw log-probs are then the trainer's: after the temperature, and before top-p.
        """
        model = self.model_runner.get_model()
        compute_logits = model.compute_logits

        def shaped(*args: Any, **kwargs: Any) -> Tensor | None:
            logits: Tensor | None = compute_logits(*args, **kwargs)
            if logits is None:
                return None
            logits = logits.float()
            logits[..., vocab_size:] = -torch.inf
            return logits if self._temperature == 1 else logits.div_(self._temperature)

        model.compute_logits = shaped
        self.set_temperature(temperature)

    def set_temperature(self, temperature: float) -> None:
        self._temperature = temperature

    def discard_cache(self) -> None:
        """On a CPU, the cache then takes only as much memory as the next requests fill."""
        discard(self.model_runner.kv_caches)

    def try_adapters(self, outline: Outline) -> list[str]:
        """Returns the targets that this rank cannot adapt."""
        self.adapter_slot = AdapterSlot(self.model_runner.get_model(), outline)
        with set_current_vllm_config(self.vllm_config):
            return self.adapter_slot.misfits(self.vllm_config.model_config, self.device)

    def end_sync(self, merge: bool) -> str | None:
        """Returns why it failed. The adapters go in last: vLLM drops all as an update finishes."""
        transfer = self.weight_transfer_engine
        adapters, transfer.adapters = transfer.adapters, {}
        if transfer.failure or merge:
            return transfer.failure
        try:
            self.adapter_slot.fill(adapters)
        except SyncFailed as failure:
            return str(failure)
        return None
