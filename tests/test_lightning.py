"""The Lightning plug-in, under a real Trainer."""

import os

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from aiocontainer.torch.lightning import CheckpointIO

from .support.helpers import assert_same, torch_bytes

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class Regression(lightning.LightningModule):
    def __init__(self, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.layer, self.steps_taken = torch.nn.Linear(4, 1), 0

    def training_step(self, batch):
        self.steps_taken += 1
        return (self.layer(batch) - 1).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


def fit(root, epochs, plugin, keeper=None, resume=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_epochs=epochs,
        plugins=[plugin],
        callbacks=[keeper] if keeper else [],
        enable_checkpointing=bool(keeper),
        default_root_dir=root,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = torch.utils.data.DataLoader(torch.arange(32.0).view(8, 4) / 32, batch_size=4)
    trainer.fit(Regression(), data, ckpt_path=resume)
    return trainer


def assert_resumes(root, plugin, path):
    resumed, uninterrupted = fit(root, 4, plugin, resume=path).model, fit(root, 4, CheckpointIO()).model
    assert resumed.steps_taken == 4
    assert_same(resumed.state_dict(), uninterrupted.state_dict())


def test_local_checkpoints_are_saved_pruned_and_resumed(tmp_path):
    keeper = ModelCheckpoint(tmp_path / "new" / "folder", filename="{epoch}")
    trainer = fit(tmp_path, 2, plugin := CheckpointIO(), keeper)
    assert os.listdir(keeper.dirpath) == ["epoch=1.ckpt"]
    assert torch.load(keeper.best_model_path)["global_step"] == 4
    assert_same(Regression.load_from_checkpoint(keeper.best_model_path).state_dict(), trainer.model.state_dict())
    assert_resumes(tmp_path, plugin, keeper.best_model_path)


def test_checkpoints_on_s3(s3, key, tmp_path):
    plugin, url = CheckpointIO(storage_options=s3.options), f"s3://bucket/{key}/last.ckpt"
    trainer = fit(tmp_path, 2, plugin)
    trainer.save_checkpoint(url)
    assert s3.get(f"{key}/last.ckpt").startswith(b"PK")
    assert_resumes(tmp_path, plugin, url)
    trainer.strategy.remove_checkpoint(url)
    trainer.strategy.remove_checkpoint(url)
    assert s3.get(f"{key}/last.ckpt") is None
    with pytest.raises(FileNotFoundError, match=key):
        plugin.load_checkpoint(url)

    CheckpointIO().save_checkpoint({"epoch": 1}, url, storage_options=s3.options)
    assert plugin.load_checkpoint(url) == {"epoch": 1}


def test_classes_are_rebuilt_only_if_allowed(tmp_path):
    (path := tmp_path / "theirs.ckpt").write_bytes(torch_bytes({"activation": torch.nn.ReLU()}))
    assert CheckpointIO().load_checkpoint(path, weights_only=False)["activation"].name == "ReLU"
    assert type(CheckpointIO(allow=[torch.nn.ReLU]).load_checkpoint(path)["activation"]) is torch.nn.ReLU
