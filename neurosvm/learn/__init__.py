"""Cross-validated prediction. Every step that is estimated from subjects is fitted inside the training fold."""
