"""What FastDeploy's settings, tensors and layers mean in our terms. None of it needs a framework."""
