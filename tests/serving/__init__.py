"""Tests in FastDeploy's and PaddleFormers' real sources, which `make test-serving` runs."""
