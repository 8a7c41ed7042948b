//! A PostgreSQL URL, whose every security parameter is either obeyed or refused.

use sqlx::postgres::{PgConnectOptions, PgSslMode};
use url::Url;

/// Above the number of statements that either program has.
const PREPARED_STATEMENTS: usize = 256;
const ROOT_CERTIFICATE: [&str; 3] = ["sslrootcert", "ssl-root-cert", "ssl-ca"];
const OTHERS_OBEYED: [&str; 6] = ["sslmode", "ssl-mode", "sslcert", "ssl-cert", "sslkey", "ssl-key"];
/// A parameter that has one of these in its name is about security.
const SECURITY_WORDS: [&str; 8] = ["ssl", "tls", "gss", "krb", "binding", "require", "auth", "cert"];
/// With these values, such a parameter demands nothing.
const UNDEMANDING: [&str; 3] = ["disable", "prefer", "false"];

/// The error quotes no value.
pub fn options(text: &str) -> Result<PgConnectOptions, String> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "postgres" | "postgresql"));
    let mut url =
        url.ok_or("expected a URL like postgres://user:password@host/database; leave it out to use SQLite")?;
    let mut parameters = Vec::from_iter(url.query_pairs().into_owned());
    let is_root = |name: &str| ROOT_CERTIFICATE.contains(&name);
    for (name, value) in &parameters {
        let is_about_security = SECURITY_WORDS.iter().any(|word| name.to_lowercase().contains(word));
        let is_obeyed = is_root(name) || OTHERS_OBEYED.contains(&&**name);
        if is_about_security && !is_obeyed && !UNDEMANDING.contains(&&**value) {
            return Err(format!("Sotto cannot obey `{name}`; remove it, and use `sslmode=verify-full`"));
        }
    }
    let names_roots = parameters.iter().any(|(name, _)| is_root(name));
    let has_mode = parameters.iter().any(|(name, _)| name.ends_with("mode") && name.starts_with("ssl"));
    // The system's roots are always trusted.
    parameters.retain(|(name, value)| !(is_root(name) && value == "system"));
    url.query_pairs_mut().clear().extend_pairs(parameters);

    let options: PgConnectOptions = url.as_str().parse().map_err(|_| "its `sslmode`, host or port is not valid")?;
    let mode = match options.get_ssl_mode() {
        PgSslMode::Disable | PgSslMode::Allow | PgSslMode::Prefer if names_roots && has_mode => {
            return Err("that `sslmode` would ignore `sslrootcert`; use `sslmode=verify-full`".into());
        }
        // Anyone can get a certificate from the system's roots, so only the host's name proves anything.
        PgSslMode::VerifyCa => PgSslMode::VerifyFull,
        _ if names_roots => PgSslMode::VerifyFull,
        mode => mode,
    };
    // PgBouncer refuses `extra_float_digits`.
    Ok(options.ssl_mode(mode).extra_float_digits(None).statement_cache_capacity(PREPARED_STATEMENTS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_security_parameter_is_obeyed_or_refused_by_name() {
        for (query, expected) in [
            ("", Ok("Prefer")),
            ("connect_timeout=5&application_name=x&gssencmode=disable&channel_binding=prefer", Ok("Prefer")),
            ("sslmode=require", Ok("Require")),
            ("sslmode=verify-full", Ok("VerifyFull")),
            ("sslmode=verify-ca", Ok("VerifyFull")),
            ("sslmode=require&sslrootcert=/ca.pem", Ok("VerifyFull")),
            ("sslrootcert=system", Ok("VerifyFull")),
            ("sslmode=prefer&sslrootcert=/ca.pem", Err("`sslrootcert`")),
            ("sslmode=verifyfull", Err("`sslmode`")),
            ("sslMode=verify-full", Err("`sslMode`")),
            ("ssl=true", Err("`ssl`")),
            ("sslmode=require&channel_binding=require", Err("`channel_binding`")),
            ("sslcrl=/revoked.pem", Err("`sslcrl`")),
            ("require_auth=scram-sha-256", Err("`require_auth`")),
        ] {
            match (options(&format!("postgres://u:secret@h/d?{query}")), expected) {
                (Ok(options), Ok(mode)) => assert_eq!(format!("{:?}", options.get_ssl_mode()), mode, "{query}"),
                (Err(error), Err(name)) => assert!(error.contains(name) && !error.contains("secret"), "{error}"),
                (found, _) => panic!("{query}: {:?}", found.map(drop)),
            }
        }
    }
}
