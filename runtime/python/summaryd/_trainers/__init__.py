"""For each kind of training loop: where its loss, its scaler and its steps are."""
