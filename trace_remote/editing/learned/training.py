"""Train an editor's network: on a rewording the new object should be likely, and other text should stay as it is."""

from __future__ import annotations

import logging
import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch

from trace_remote.editing.learned import files
from trace_remote.editing.methods.method import require_amounts
from trace_remote.engine.editing.gradients import Trial, Trials, read_gradients, try_updates
from trace_remote.errors import TraceError
from trace_remote.validation import plain_numbers, require_count

if TYPE_CHECKING:
    from trace_remote.editing.learned.examples import Example, Examples
    from trace_remote.editing.learned.network import Network
    from trace_remote.engine.editing.gradients import Gradient
    from trace_remote.models.model import Model
    from trace_remote.progress import Progress

log = logging.getLogger(__name__)

STEP = "training"
CALIBRATION_EXAMPLES = 64
VALIDATION_EXAMPLES = 48
VALIDATION_STEPS = 50
WARM_UP_STEPS = 10
LARGEST_GRADIENT = 1.0
SAVE_SECONDS = 60.0


@dataclass(frozen=True, kw_only=True)
class Plan:
    minutes: float | None
    steps: int | None
    batch: int
    rate: float
    edit_weight: float
    seed: int

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_amounts(self, "minutes", or_none=True)
        require_amounts(self, "rate", "edit_weight")
        require_count("The number of steps", self.steps or 0, 10**9, least=0)
        require_count("The batch", self.batch, 10**4)
        require_count("The seed", self.seed, 2**32 - 1, least=0)

    def share_done(self, steps: int, seconds: float) -> float:
        if self.steps == 0:
            return 1
        return max(steps / (self.steps or math.inf), seconds / 60 / (self.minutes or math.inf))


@dataclass
class Record:
    """How far training has come."""

    steps: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    validation: list[dict[str, float]] = field(default_factory=list)
    kept_step: int = 0


class Trainer:
    def __init__(self, model: Model, network: Network, plan: Plan, examples: tuple[Examples, Examples]) -> None:
        self._model, self._network, self._plan = model, network, plan
        self._examples, self._held_out = examples[0], examples[1].draw("validation", VALIDATION_EXAMPLES)
        self._layers = network.design["layers"]
        self._optimiser = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
        self._memo: dict[Any, Any] = {}
        self._best: dict[str, torch.Tensor] = {}
        self._record = Record()

    def train(self, checkpoint: Path, progress: Progress) -> Record:
        """Leaves the network as it was at its best validation. Until then, `checkpoint` holds the state."""
        if not self._resume(checkpoint):
            calibration = self._examples.draw(f"calibration {self._plan.seed}", CALIBRATION_EXAMPLES)
            self._network.calibrate(self._gradients(calibration))
            self._validate()
        record = self._record
        saved = record.seconds
        while (share := self._plan.share_done(record.steps, record.seconds)) < 1:
            if share:
                progress(STEP, record.steps, max(round(record.steps / share), record.steps + 1))
            started, cpu_started = time.monotonic(), time.process_time()
            self._step(share)
            if record.steps % VALIDATION_STEPS == 0:
                self._validate()
            record.seconds += time.monotonic() - started
            record.cpu_seconds += time.process_time() - cpu_started
            if record.seconds - saved >= SAVE_SECONDS:
                self._save(checkpoint)
                saved = record.seconds
        if record.validation[-1]["step"] < record.steps:
            self._validate()
        progress(STEP, record.steps, record.steps)
        if record.steps and not record.kept_step:
            log.warning("Training never improved on the untrained editor, which is kept: train longer, or lower rate.")
        self._network.load_state_dict(self._best)
        checkpoint.unlink(missing_ok=True)
        return record

    def _step(self, share: float) -> None:
        plan, record = self._plan, self._record
        self._optimiser.param_groups[0]["lr"] = plan.rate * min((record.steps + 1) / WARM_UP_STEPS, 1) * (1 - share)
        self._optimiser.zero_grad()
        with torch.enable_grad():
            self._try(self._examples.draw(f"{plan.seed} {record.steps}", plan.batch), is_training=True)
        # A batch that overflows is passed over.
        if torch.nn.utils.clip_grad_norm_(self._network.parameters(), LARGEST_GRADIENT).isfinite():
            self._optimiser.step()
        record.steps += 1

    def _gradients(self, examples: list[Example]) -> list[Gradient]:
        return self._model.compute(read_gradients, self._layers, [example.edit for example in examples], self._memo)

    def _try(self, examples: list[Example], is_training: bool) -> Trials:
        """The trials are all the rewordings, all the kept texts and, in validation, all the prompts."""
        updates = self._network(self._model, [example.edit for example in examples], self._gradients(examples))
        weights = {"reworded": self._plan.edit_weight, "kept": 1.0} | ({} if is_training else {"edit": 0.0})
        trials = [
            Trial(update=index, text=getattr(example, kind), is_kept=kind == "kept", weight=weight / len(examples))
            for kind, weight in weights.items()
            for index, example in enumerate(examples)
        ]
        detached = [[(values.detach(), keys.detach()) for values, keys in update] for update in updates]
        found = self._model.compute(try_updates, self._layers, detached, trials, is_training, self._memo)
        if is_training:
            parts = [part for update in updates for factors in update for part in factors]
            torch.autograd.backward(parts, found["gradients"])
        return found

    def _validate(self) -> None:
        record, count = self._record, len(self._held_out)
        with torch.no_grad():
            found = self._try(self._held_out, is_training=False)
        nll, drift = fmean(found["losses"][:count]), fmean(found["losses"][count : 2 * count])
        scores = {
            "step": record.steps,
            "loss": self._plan.edit_weight * nll + drift,
            "exact": 100 * fmean(found["are_right"][2 * count :]),
            "exact_reworded": 100 * fmean(found["are_right"][:count]),
            "drift": drift,
        }
        if not record.steps and not math.isfinite(scores["loss"]):
            raise TraceError(f"{self._model.name} overflowed on the first examples: use bfloat16 or float32.")
        if not record.steps or scores["loss"] < min(earlier["loss"] for earlier in record.validation):
            self._best = {name: tensor.clone() for name, tensor in self._network.state_dict().items()}
            record.kept_step = record.steps
        record.validation.append(scores)
        log.info(
            "Step %(step)d, validation: loss %(loss).3f; new object on %(exact).0f%% of prompts and "
            "%(exact_reworded).0f%% of rewordings; drift %(drift).3f nats.",
            scores,
        )

    def _save(self, checkpoint: Path) -> None:
        groups = {"now": self._network.state_dict(), "best": self._best, **self._optimiser.state_dict()["state"]}
        tensors = {f"{group}/{name}": tensor for group, own in groups.items() for name, tensor in own.items()}
        files.write(checkpoint, files.CHECKPOINT, tensors, asdict(self._record))

    def _resume(self, checkpoint: Path) -> bool:
        try:
            tensors, record = files.read(checkpoint, files.CHECKPOINT)
        except TraceError:
            return False
        groups: dict[str, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = tensor
        self._network.load_state_dict(groups.pop("now"))
        self._best, self._record = groups.pop("best"), Record(**record)
        moments = {int(index): own for index, own in groups.items()}
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})
        log.info("Going on from step %d.", self._record.steps)
        return True
