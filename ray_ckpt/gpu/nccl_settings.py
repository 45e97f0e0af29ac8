"""The settings of NCCL with which its communicators can be kept in a snapshot."""

# For each variable: the value that a snapshot needs.
FOR_SNAPSHOTS = {
    "NCCL_CUMEM_ENABLE": "1",
    "NCCL_CUMEM_HOST_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_IB_DISABLE": "1",
}
