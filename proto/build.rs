//! Compiles the contract without needing `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=crypto.proto");
    tonic_prost_build::configure()
        // These carry message content, so they get no `Debug` that could reach a log.
        .skip_debug([".sotto.crypto.v1.Plaintext", ".sotto.crypto.v1.SealRequest"])
        .compile_fds(protox::compile(["crypto.proto"], ["."])?)?;
    Ok(())
}
