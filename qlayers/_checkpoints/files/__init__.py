"""Folders, safetensors files, and replacing them safely."""
