"""The settings that the tasks which learn from transcripts share."""

from dataclasses import dataclass
from typing import Any

from w2v.errors import require
from w2v.models.asr.recogniser import ReadoutConfig
from w2v.tasks.masks import LAYERDROP_HELP
from w2v.text.normalise import NORMALISE_HELP, Normaliser
from w2v.utils.lines import check_encoding
from w2v.utils.settings import check_choice, check_limit, check_range, free_setting, setting

RECIPES = ("frozen", "full", "lora")
_MOST_RANK = 1024


@dataclass
class FinetuningConfig(ReadoutConfig):
    recipe: str | None = setting(None, "what a later run goes on with; recipe= sets it")
    scale_to_labels: bool = setting(
        False, "fit the length, batch, freeze and head's rate to the labels, unless they are given"
    )
    keep_head: bool = free_setting(True, "a recogniser in checkpoint= keeps its head and tokens")
    lexicon: str | None = setting(
        None, "a file of words and their spellings", role="input", alias="lexicon"
    )
    normalise: Any = free_setting(None, NORMALISE_HELP, alias="normalise")
    encoding: str | None = free_setting(
        None, "the code page of tokens and lexicon; null: encoding="
    )
    features: str | None = setting(
        None,
        "a folder from w2v extract, used while the encoder is frozen",
        role="input",
        alias="features",
    )
    unfreeze_after: int | None = setting(
        None, "updates before the encoder learns too; null: never", common=True
    )
    freeze_convolutions: bool = setting(False, "the front end's convolutions never learn")
    lora_rank: int = setting(0, "adapters of this rank learn in the encoder's place; 0: none")
    encoder_lr_ratio: float = setting(0.1, "the encoder's learning rate over optim.lr")
    head_lr_ratio: float = setting(1.0, "the head's learning rate over optim.lr")
    cache: bool = free_setting(True, "keep a frozen encoder's features in the run folder")
    longest_seconds: float = setting(
        40.0, "longer utterances are rejected, as labelled audio is never cropped"
    )
    time_mask_share: float = setting(0.15, "share of the head's input frames hidden in training")
    time_mask_ms: float = setting(50.0, "length of a hidden span")
    channel_mask_share: float = setting(
        0.2, "share of the head's input channels hidden in training"
    )
    channel_mask_size: int = setting(4, "width of a hidden band")
    mask_prob: float = setting(0.0, "share of z's frames that spans would hide without overlaps")
    mask_length: int = setting(10, "frames in such a span")
    mask_channel_prob: float = setting(0.0, "the same for z's channels")
    mask_channel_length: int = setting(64, "channels in such a span")
    layerdrop: float = setting(0.0, LAYERDROP_HELP)

    def __post_init__(self) -> None:
        Normaliser.from_setting(self.normalise)
        check_encoding(self.encoding)
        if self.recipe:
            check_choice("task", self, "recipe", RECIPES)
        check_range("task", self, "unfreeze_after lora_rank", at_least=0)
        check_limit("task", self, "lora_rank", _MOST_RANK)
        shares = "time_mask_share channel_mask_share mask_prob mask_channel_prob layerdrop"
        check_range("task", self, shares, at_least=0, below=1)
        check_range("task", self, "encoder_lr_ratio head_lr_ratio longest_seconds", above=0)
        sizes = "time_mask_ms channel_mask_size mask_length mask_channel_length"
        check_range("task", self, sizes, above=0)
        require(
            not self.lora_rank or self.unfreeze_after is not None,
            "With task.unfreeze_after=null the adapters would never learn. Use recipe=lora.",
        )
        require(
            not (self.features and self.masks_encoder),
            "This recipe masks inside the encoder, so features= cannot stand in for it. Give "
            "checkpoint= alone, or use recipe=frozen.",
        )

    @property
    def masks_encoder(self) -> bool:
        """Its output then differs in every epoch, frozen or not."""
        return bool(self.mask_prob or self.mask_channel_prob or self.layerdrop)
