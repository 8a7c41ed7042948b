//! Compiles the contract without needing `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=crypto.proto");
    println!("cargo:rerun-if-changed=admin.proto");
    tonic_prost_build::configure()
        // These carry message content, so they get no `Debug` that could reach a log.
        .skip_debug(
            ["Plaintext", "SealRequest", "Attachment", "SealedAttachment"]
                .map(|name| format!(".sotto.crypto.v1.{name}")),
        )
        .compile_fds(protox::compile(["crypto.proto", "admin.proto"], ["."])?)?;
    Ok(())
}
