"""What `accelerator.prepare` has made, in `fit` and `drive`. accelerate is never imported first."""
