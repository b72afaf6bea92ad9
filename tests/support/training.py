"""A small fine-tune for either of Lightning's packages. Its result depends on all that a resume restores."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import tensorferry as ferry

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Interrupted(Exception):
    pass


def fine_tune(package, excluding=True):
    class FineTune(package.LightningModule):
        def __init__(self, pretrained=0, seed=1, stop_at=None):
            super().__init__()
            self.save_hyperparameters(ignore="stop_at")
            self.stop_at, self.steps_run, self.restored_note = stop_at, 0, None
            torch.manual_seed(pretrained)
            self.backbone = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16)).requires_grad_(False)
            torch.manual_seed(seed)
            self.head = nn.Linear(16, 6)
            self.register_buffer("best_image", torch.empty(0))
            ferry.exclude(self, "best_image")
            if excluding:
                ferry.exclude_frozen(self.backbone)

        def forward(self, x):
            return self.head(self.backbone(x))

        def on_train_epoch_start(self):
            if self.current_epoch == self.stop_at:
                raise Interrupted

        def training_step(self, x):
            self.best_image, self.steps_run = x.clone(), self.steps_run + 1
            self.output_dtype = (output := self(x)).dtype
            self.log("score", float([3, 5, 1, 4, 2, 6][self.current_epoch]))
            return (output - x).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.head.parameters(), 0.05, foreach=False)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["note"] = {"keys": list(checkpoint["state_dict"])}

        def on_load_checkpoint(self, checkpoint):
            self.restored_note = checkpoint.get("note")

    return FineTune


def batches():
    return DataLoader(torch.randn(8, 6, generator=torch.Generator().manual_seed(0)), batch_size=4)


def weights(model):
    """All but the image, whatever the state dict leaves out."""
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: tensor.detach().cpu() for name, tensor in named if name != "best_image"}
