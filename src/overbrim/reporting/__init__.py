"""One self-contained page that shows a training run."""
