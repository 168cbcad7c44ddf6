"""Two JAX processes share a mesh. `test_batches` runs this in an empty network namespace."""

import fcntl
import multiprocessing.connection
import socket
import struct

ADDRESS = "127.0.0.1:29500"


def work(rank):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        ADDRESS, 2, rank, coordinator_bind_address=ADDRESS, cluster_detection_method="deactivate"
    )
    import jaxblr as blr
    from benchmarks import reference

    from .problems import assert_matches, ordinary

    (X, y), prior = ordinary(9, 2, batch=(11,)), blr.Prior(0.0, 2.0)
    mesh = jax.make_mesh((4,), ("batch",))
    post = blr.fit_batch(X, y, prior, 0.5, mesh=mesh, chunk_size=8)
    for i in range(11):
        assert_matches(post[i], reference.fit(X[i], y[i], 0, 2, 0.5))
    post = blr.condition(blr.summarize_stream(zip(X, y), mesh=mesh, chunk_size=40), prior, 0.5)
    assert_matches(post, reference.fit(X.reshape(-1, 2), y.ravel(), 0, 2, 0.5))
    jax.distributed.shutdown()


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "needs a namespace of its own"
    set_flags, up = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=work, args=(rank,)) for rank in range(2)]
    for process in processes:
        process.start()
    multiprocessing.connection.wait([process.sentinel for process in processes], timeout=150)
    for process in processes:
        process.join(10)
        process.kill()  # one that waits for a failed partner ignores gentler signals
    assert [process.exitcode for process in processes] == [0, 0]
