"""The training budget. It has its own module because the command line needs it before torch is imported."""

import enum


class Budget(enum.StrEnum):
    none = "none"
    fine_tune = "fine-tune"
    scratch = "scratch"
