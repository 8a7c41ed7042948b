//! `sotto certificates`.

use anyhow::{Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use sotto_common::{
    files,
    layout::Layout,
    link::{AUTHORITY_FILE, IDENTITY_FILE, SIDECAR_NAME},
};

/// The authority's key is never written, so nothing can sign a third certificate. Nothing expires, because
/// an outage on a forgotten date is the greater risk: running this again is the revocation.
pub fn run(layout: &Layout) -> Result<()> {
    ensure!(
        layout.app_settings().exists() || layout.crypto_settings().exists(),
        "there is no installation in {}",
        layout.0.display()
    );
    let mut authority = named("Sotto link authority", Vec::new())?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    for (folder, name, purpose) in [
        (layout.app(), "sotto", ExtendedKeyUsagePurpose::ClientAuth),
        (layout.crypto(), SIDECAR_NAME, ExtendedKeyUsagePurpose::ServerAuth),
    ] {
        let (mut certificate, key) = (named(name, vec![name.into()])?, KeyPair::generate()?);
        certificate.extended_key_usages = vec![purpose];
        let identity = certificate.signed_by(&key, &authority)?.pem() + &key.serialize_pem();
        files::create_private_dir(&folder)?;
        files::write_private(&folder.join(IDENTITY_FILE), identity.as_bytes())?;
        files::write_private(&folder.join(AUTHORITY_FILE), authority.pem().as_bytes())?;
        println!(
            "Wrote {IDENTITY_FILE} and {AUTHORITY_FILE} in {}. Give that pair to every `{name} serve`.",
            folder.display()
        );
    }
    println!("They take effect at the next start. Earlier certificates do not work with these.");
    Ok(())
}

fn named(name: &str, hosts: Vec<String>) -> Result<CertificateParams> {
    let mut certificate = CertificateParams::new(hosts)?;
    certificate.distinguished_name.push(DnType::CommonName, name);
    Ok(certificate)
}
