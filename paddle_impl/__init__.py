"""What qlayers does differently in PaddlePaddle. Private: import qlayers.paddle."""
