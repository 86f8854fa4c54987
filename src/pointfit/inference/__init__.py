"""What follows a fit: covariances, profiles, the bootstrap, tests and predictions."""
