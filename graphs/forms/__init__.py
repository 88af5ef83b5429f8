"""The forms of a model: `stored` on disk, `cpu` on our kernels, and `paged` on OpenVINO's ops for GPUs."""
