//! The reference page and the schemas are what the programs say of themselves.

use std::{env, fs};

use serde_json::{Value, json};
use sotto_tests::{
    CHECKOUT,
    installation::{DELEGATION, Installation, program},
    schemas,
};

fn printed(name: &str, arguments: &[&str]) -> String {
    String::from_utf8(program(name).args(arguments).output().unwrap().stdout).unwrap()
}

#[test]
fn the_reference_and_the_schemas_are_current() {
    let page = fs::read_to_string(format!("{CHECKOUT}/docs/settings.md")).unwrap();
    let introduction = page.split("\n## `").next().unwrap();
    for (file, generated) in [
        (
            "docs/settings.md",
            [introduction.into(), printed("sotto", &["settings"]), printed("sotto-crypto", &["settings"])].concat(),
        ),
        ("schemas/sotto.json", printed("sotto", &["settings", "--format", "schema"])),
        ("schemas/sotto-crypto.json", printed("sotto-crypto", &["settings", "--format", "schema"])),
    ] {
        let path = format!("{CHECKOUT}/{file}");
        if env::var_os("REGENERATE").is_some() {
            fs::write(&path, &generated).unwrap();
        }
        assert!(
            fs::read_to_string(path).unwrap() == generated,
            "{file} is stale; run `REGENERATE=1 tests/run settings::`"
        );
    }
}

#[test]
fn the_schemas_take_what_the_programs_take_and_no_typo() {
    let folder = tempfile::tempdir().unwrap();
    let sotto = Installation::init(folder.path(), "http://127.0.0.1:1", &[]);
    sotto.run("sotto", &["agent", "add", "a", "https://agent.example", "--allow", "example.org"]);
    sotto.append_settings("headers.X-Key = { env = 'KEY' }\n[agents.a.rooms.'!r:x']\ndaily_budget = 3");
    sotto.run("sotto", &["agent", "list"]);
    for (schema, file) in [("sotto", "app/sotto.toml"), ("sotto-crypto", "crypto/sotto-crypto.toml")] {
        let mut settings: Value = toml::from_str(&fs::read_to_string(sotto.dir.join(file)).unwrap()).unwrap();
        assert_eq!(schemas::check(schema, &settings), Ok(()));
        settings["log_levle"] = "info".into();
        assert!(schemas::check(schema, &settings).is_err());
    }
    assert!(schemas::check(DELEGATION, &json!({ "audit_schema": DELEGATION })).is_err());
}

#[test]
fn each_shell_gets_completions() {
    for shell in ["bash", "fish", "zsh"] {
        assert!(printed("sotto", &["completions", shell]).contains("doctor"));
        assert!(printed("sotto-crypto", &["completions", shell]).contains("recovery-key"));
    }
}
