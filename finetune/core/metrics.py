"""What each score's name means: which way is better, and how it is shown."""

SHARES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "exact_match": "exact match",
    "f1": "F1",
    "precision": "precision",
    "recall": "recall",
    "roc_auc": "ROC AUC",
    "average_precision": "average precision",
    "coverage": "interval coverage",
}
FITS = {"r2": "R²", "pearson": "Pearson's r"}
ERRORS = {"rmse": "RMSE", "mae": "MAE", "log_loss": "log loss", "brier": "Brier score"}


def is_share(metric: str) -> bool:
    return metric.partition(":")[0] in SHARES


def sign(metric: str) -> int:
    """Times this, more is better."""
    return -1 if metric.partition(":")[0] in ERRORS else 1


def title(metric: str) -> str:
    """One of several quantities has its own scores, such as "rmse:price"."""
    name, _, quantity = metric.partition(":")
    return (SHARES | FITS | ERRORS)[name] + (f" of {quantity}" if quantity else "")


def name_of(typed: str) -> str:
    return typed.lower().replace("-", "_")
