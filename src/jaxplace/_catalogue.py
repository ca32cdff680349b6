"""The name, explanation and remedy of every finding. `run`, `lint`, `explain` and the docs draw on it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    why: str
    remedy: str
    bad: str
    good: str
    run: bool = True
    lint: bool = True


_RULES = (
    Rule(
        name="scope-lost",
        summary="Work started under a default-device scope ran elsewhere, in a thread or a child process.",
        why="`jax.default_device` is thread-local. Threads, pool tasks and worker processes never see it, "
        "so their work lands on the accelerator. Held across an `await` or a `yield`, it leaks into other "
        "code instead.",
        remedy='Use `jaxplace.on("cpu")` for the scope, or wrap the loader in `jaxplace.pipeline(...)`.',
        bad='with jax.default_device("cpu"), ThreadPoolExecutor() as pool:\n'
        "    images = list(pool.map(jnp.tanh, np.ones((4, 64, 64))))",
        good='with jaxplace.on("cpu"), ThreadPoolExecutor() as pool:\n'
        "    images = list(pool.map(jnp.tanh, np.ones((4, 64, 64))))",
    ),
    Rule(
        name="worker-opened-accelerator",
        summary="A child process opened the accelerator.",
        why="A process opens every backend at its first array or device query, even one for the CPU. On a "
        "GPU that reserves memory which the model needs, and a TPU admits only one process.",
        remedy="Wrap the loader in `jaxplace.pipeline(...)`, or start the workers inside "
        '`jaxplace.on("cpu")`.',
        bad='with get_context("spawn").Pool(1) as pool:\n    pool.apply(jax.device_count)',
        good='with jaxplace.on("cpu"), get_context("spawn").Pool(1) as pool:\n'
        "    pool.apply(jax.device_count)",
        lint=False,
    ),
    Rule(
        name="import-time-array",
        summary="Importing a module started a backend.",
        why="An array or a device query at module level, in a class body or in a default argument opens the "
        "accelerator in every process that imports the module, before the program can choose its platform "
        "or call `jax.distributed.initialize()`.",
        remedy="Use NumPy for constants, or build the array inside the function that needs it.",
        bad="WEIGHTS = jnp.array([0.299, 0.587, 0.114])",
        good="WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)",
    ),
    Rule(
        name="late-platform-setting",
        summary="The platform was chosen too late to have any effect.",
        why="JAX reads `JAX_PLATFORMS` when it is imported, and `jax_platforms` when its first backend "
        "starts. Later changes are ignored without a word.",
        remedy="Set the variable before `import jax`, or call `jaxplace.cpu_only()` before the first array.",
        bad='import jax\nos.environ["JAX_PLATFORMS"] = "cpu"',
        good="import jax\njaxplace.cpu_only()",
        run=False,
    ),
    Rule(
        name="remote-device",
        summary="A device of another process was used as if it were local.",
        why="`jax.devices()` lists the devices of every host, so its first entry belongs to process 0. "
        "The code works on one host and fails on all the others of a pod.",
        remedy="Use `jax.local_devices(backend=...)` or `jaxplace.device(...)`.",
        bad='x = jax.device_put(1.0, jax.devices("cpu")[0])',
        good='x = jax.device_put(1.0, jax.local_devices(backend="cpu")[0])',
    ),
    Rule(
        name="staged-allocation",
        summary="An array was built whole on one device only to be moved to another, or split.",
        why="JAX builds a new array on the default device and applies `device=` afterwards. The accelerator "
        "must hold all of it for a moment, even when it is meant for the host or for many devices.",
        remedy="Create it in place, with `jaxplace.numpy`'s `device=` or `jaxplace.create(fn, to=...)`.",
        bad='buffer = jnp.zeros(2**24, device=jax.local_devices(backend="cpu")[0])',
        good='buffer = jaxplace.numpy.zeros(2**24, device="cpu")',
    ),
    Rule(
        name="sync-in-loop",
        summary="A line makes the host wait for the accelerator at (nearly) every step.",
        why="JAX runs ahead of the accelerator so that it never idles. Reading a value (`assert`, `if`, "
        "`float`, `.item()`, `np.asarray`, printing) stops the host until all earlier work has finished, "
        "and the accelerator then idles until the next step is dispatched.",
        remedy="Keep the value on the device, and read it every Nth step or after the loop.",
        bad="step = jax.jit(jnp.cos)\nloss, total = jnp.ones(()), 0\n"
        "for _ in range(100):\n    loss = step(loss)\n    total += float(loss)",
        good="step = jax.jit(jnp.cos)\nloss, total = jnp.ones(()), 0\n"
        "for _ in range(100):\n    loss = step(loss)\n    total += loss\nprint(total)",
    ),
    Rule(
        name="repeated-upload",
        summary="The same large host array is uploaded again and again.",
        why="A NumPy argument is copied to the accelerator on every call. Nothing is cached.",
        remedy="Upload it once, before the loop, with `jax.device_put` or `jaxplace.put`.",
        bad="table = np.ones((1024, 1024), np.float32)\nfor _ in range(20):\n    jnp.sum(table)",
        good="table = jax.device_put(np.ones((1024, 1024), np.float32))\n"
        "for _ in range(20):\n    jnp.sum(table)",
        lint=False,
    ),
    Rule(
        name="round-trip",
        summary="A large array went to the host and straight back.",
        why="A NumPy function given a JAX array waits for it and copies it to the host. The next JAX "
        "operation uploads the result again.",
        remedy="Use the `jax.numpy` function instead, so that the data stays on the accelerator.",
        bad="x = jnp.ones((1024, 1024))\ny = jnp.tanh(np.maximum(x, 0))",
        good="x = jnp.ones((1024, 1024))\ny = jnp.tanh(jnp.maximum(x, 0))",
        lint=False,
    ),
    Rule(
        name="step-on-host",
        summary="Jitted work ran on the CPU because an input was committed there, "
        "with no scope asking for it.",
        why="A computation follows its committed inputs. One batch that is committed to the CPU, by "
        "`from_dlpack` or `device_put`, takes the whole step there, and every other input with it.",
        remedy='Move that input first, with `jaxplace.put(x, "accelerator")`, or run the call inside '
        '`jaxplace.on("cpu")` if the CPU is meant.',
        bad="weights, batch = jnp.ones((512, 512)), jnp.from_dlpack(np.ones((8, 512), np.float32))\n"
        "jax.jit(lambda w, x: x @ w)(weights, batch)",
        good="weights, batch = jnp.ones((512, 512)), jnp.from_dlpack(np.ones((8, 512), np.float32))\n"
        'jax.jit(lambda w, x: x @ w)(weights, jaxplace.put(batch, "accelerator"))',
        lint=False,
    ),
    Rule(
        name="unchecked-copy",
        summary="`copy=False` with `device=`, which JAX neither honours nor rejects reliably.",
        why="`jax.numpy`'s `astype` and `asarray` copy silently for some placements under `copy=False`, and "
        "raise for others where no copy is needed.",
        remedy="Use `jaxplace.numpy`'s function of the same name, which shares the buffers or raises.",
        bad="y = jnp.asarray(jnp.ones(4), device=jax.local_devices()[0], copy=False)",
        good="y = jaxplace.numpy.asarray(jnp.ones(4), device=jax.local_devices()[0], copy=False)",
        run=False,
    ),
    Rule(
        name="out-of-memory",
        summary="The accelerator filled up.",
        why="The arrays that were alive, with the new one and the program's temporaries, did not fit. The "
        "line that failed is often not the one that holds the memory.",
        remedy="Free, donate, shard or offload what the largest holders keep alive.",
        bad="history = [jnp.ones((2048, 2048)) for _ in range(8)]",
        good='history = [jaxplace.numpy.ones((2048, 2048), device="cpu") for _ in range(8)]',
        lint=False,
    ),
)

RULES = {rule.name: rule for rule in _RULES}
