//! The JSON Schemas in the checkout.

use std::{
    collections::HashMap,
    sync::{LazyLock, Mutex},
};

use boon::{Compiler, SchemaIndex, Schemas};
use serde_json::Value;

use crate::CHECKOUT;

pub fn check(name: &str, instance: &Value) -> Result<(), String> {
    static COMPILED: LazyLock<Mutex<(Schemas, HashMap<String, SchemaIndex>)>> = LazyLock::new(Mutex::default);
    let (schemas, names) = &mut *COMPILED.lock().unwrap();
    let compile = || Compiler::new().compile(&format!("{CHECKOUT}/schemas/{name}.json"), schemas).unwrap();
    let index = *names.entry(name.into()).or_insert_with(compile);
    schemas.validate(instance, index).map_err(|error| error.to_string())
}
