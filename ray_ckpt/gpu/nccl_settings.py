"""The settings of NCCL with which its communicators survive a sleep, or are kept in a snapshot."""

# While it captures a CUDA graph, NCCL lets a rank's peers map the graph's tensors if they are in
# virtual memory, as the allocator library's are. After a wake, the peers would still use the old
# memory. NCCL does not do that with the memory of the real cudaMalloc, so nothing gets slower.
FOR_SLEEP = {"NCCL_GRAPH_REGISTER": "0"}

# The driver cannot checkpoint a process that maps another's GPU memory, and ncclCommSuspend unmaps
# only NCCL's own transport buffers. With any other value, the checkpoint may fail or hang.
REQUIRED_FOR_SNAPSHOTS = {
    **FOR_SLEEP,
    "NCCL_CUMEM_ENABLE": "1",  # or the transport buffers use CUDA IPC, and stay mapped
    "NCCL_CUMEM_HOST_ENABLE": "0",  # or ranks share host memory through the driver
    "NCCL_NVLS_ENABLE": "0",  # or NCCL makes multicast objects, on a node with NVSwitch
    "NCCL_LOCAL_REGISTER": "0",  # or peers map the buffers that a program registers
    "NCCL_WIN_ENABLE": "0",  # and likewise those that it registers as windows
}

# These are all the variables that a capture sets. Ranks on one node use no network card, but
# without the last two, NCCL opens the cards that it finds, and CRIU cannot save those.
FOR_SNAPSHOTS = {**REQUIRED_FOR_SNAPSHOTS, "NCCL_IB_DISABLE": "1", "NCCL_NET_PLUGIN": "none"}

# NCCL and Gloo would otherwise listen on the node's address, which another node does not have.
ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
