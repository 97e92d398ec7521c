"""Convolution and BatchNorm for the CPU in C++, built on first use."""
