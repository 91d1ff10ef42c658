"""Ordinary PyTorch jobs with random weights and varying shapes. None of them knows of gpu_mem.

Each builds its model anew, and gives its results and the seconds that its steps took.
"""

import logging
import os
import random
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
from torch import nn

Outcome = tuple[list[float], float]


def seed(*, is_deterministic: bool) -> None:
    random.seed(0)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(is_deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False


@contextmanager
def timed(seconds: list[float]) -> Iterator[None]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    yield
    torch.cuda.synchronize()
    seconds.append(time.perf_counter() - start)


def tokens(rows: tuple[int, int], device: str = "cuda") -> torch.Tensor:
    return torch.randint(3, 30_000, (random.randint(*rows), random.randint(64, 512)), device=device)


def train(model: Any, steps: int, loss_of: Callable[[], torch.Tensor]) -> Outcome:
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-5), []
    seconds: list[float] = []
    with timed(seconds):
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
    return [loss.item() for loss in losses], seconds[0]


def transformers_training() -> Outcome:
    import transformers

    seed(is_deterministic=True)
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4))

    def loss_of() -> torch.Tensor:
        batch = tokens((2, 12))
        return model(input_ids=batch, labels=batch).loss

    return train(model, 10, loss_of)


def transformers_generation() -> Outcome:
    import transformers

    seed(is_deterministic=True)
    config = transformers.LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_hidden_layers=4, num_attention_heads=16
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).bfloat16().eval()
    sums = []
    seconds: list[float] = []
    with timed(seconds):
        for _ in range(5):
            prompt = tokens((16, 96))
            mask = torch.ones_like(prompt)
            text = model.generate(prompt, attention_mask=mask, min_new_tokens=8, max_new_tokens=8, pad_token_id=0)
            sums.append(text.sum())
    return [float(each) for each in sums], seconds[0]


def torchvision_benchmark_mode() -> Outcome:
    import torchvision

    seed(is_deterministic=False)
    torch.backends.cudnn.benchmark = True
    with torch.device("cuda"):
        model = torchvision.models.resnet18()
    shapes = [(96, 3, 160, 160), (128, 3, 224, 224), (48, 3, 288, 288)]

    def loss_of() -> torch.Tensor:
        return model(torch.randn(random.choice(shapes), device="cuda")).float().square().mean()

    return train(model, 10, loss_of)


def lightning_fit(epochs: int = 1) -> Outcome:
    """Only the last epoch is timed. Lightning empties the cache before the first."""
    import lightning

    seed(is_deterministic=True)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    losses: list[torch.Tensor] = []
    seconds: list[float] = []
    timer = timed(seconds)

    class Model(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            layers = [nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True) for _ in range(4)]
            self.layers = nn.Sequential(nn.Embedding(30_000, 512), *layers, nn.Linear(512, 30_000))

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), lr=1e-4)

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            loss = nn.functional.cross_entropy(self.layers(batch).flatten(0, 1), batch.flatten())
            losses.append(loss.detach())
            return loss

        def on_train_epoch_start(self) -> None:
            if self.current_epoch == epochs - 1:
                timer.__enter__()

        def on_train_end(self) -> None:
            timer.__exit__(None, None, None)

    with torch.device("cuda"):
        model = Model()
    trainer = lightning.Trainer(
        accelerator="cuda", devices=1, precision="bf16-mixed", max_epochs=epochs, barebones=True
    )
    trainer.fit(model, torch.utils.data.DataLoader([tokens((4, 24), "cpu") for _ in range(10)], batch_size=None))
    return [loss.item() for loss in losses], seconds[0]


def lightning_second_epoch() -> Outcome:
    return lightning_fit(epochs=2)


# Each with how far its results may differ between runs. cuDNN picks its algorithms by timing them.
JOBS: dict[str, tuple[Callable[[], Outcome], float]] = {
    job.__name__: (job, tolerance)
    for job, tolerance in [
        (transformers_training, 0),
        (transformers_generation, 0),
        (lightning_fit, 0),
        (lightning_second_epoch, 0),
        # Last, since it leaves cuDNN in benchmark mode.
        (torchvision_benchmark_mode, 0.01),
    ]
}
