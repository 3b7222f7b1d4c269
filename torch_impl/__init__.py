"""What qlayers does differently in PyTorch. Private: import qlayers.torch."""
