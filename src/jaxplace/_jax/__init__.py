"""The only user of JAX's private names. Every difference between JAX releases lives here."""
