//! One inference on a Triton server, with its input and output in a shared region.
//!
//! `cargo run --example triton_inference -- http://127.0.0.1:8000 [cuda]`, against a server that
//! has the model in this repository's `tests/python/triton_models`, which doubles a matrix.

use gpu_shm::gpu_core::Device;
use gpu_shm::ndarray::{Array2, array};
use gpu_shm::triton::{Parameters, Registration};
use gpu_shm::{Region, RegionView, SystemRegion};
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Posts JSON, and gives the server's answer or its complaint.
pub fn post(url: &str, body: &Value) -> Result<Value> {
    let agent =
        ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
    let mut response =
        agent.post(url).send(if body.is_null() { String::new() } else { body.to_string() })?;
    let text = response.body_mut().read_to_string()?;
    match response.status().is_success() {
        true => Ok(serde_json::from_str(&text).unwrap_or_default()),
        false => Err(format!("{url}: {text}").into()),
    }
}

/// Doubles `input` in a slot, so that other requests can use the rest of the region meanwhile.
pub fn double(
    server: &str,
    region: &RegionView,
    parameters: impl Fn(&RegionView, usize, usize) -> gpu_shm::Result<Parameters>,
    input: &Array2<f32>,
) -> Result<Array2<f32>> {
    let size = input.len() * size_of::<f32>();
    let slot = region.take_slot(2 * size)?;
    slot.write(0, &[input])?;
    let request = json!({
        "inputs": [{"name": "X", "datatype": "FP32", "shape": input.shape(), "parameters": parameters(&slot, 0, size)?}],
        "outputs": [{"name": "Y", "parameters": parameters(&slot, size, size)?}],
    });
    post(&format!("{server}/v2/models/double/infer"), &request)?;
    Ok(slot.read(size, input.dim())?)
}

/// Runs `work` while the server has the region.
pub fn registered<T>(
    server: &str,
    registration: &Registration,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    post(&format!("{server}{}", registration.register_path()), &json!(registration))?;
    let outcome = work();
    post(&format!("{server}{}", registration.unregister_path()), &Value::Null)?;
    outcome
}

#[allow(dead_code, reason = "the test suite includes this file for the functions above")]
fn main() -> Result<()> {
    let server = &std::env::args().nth(1).ok_or("give the server's URL")?;
    let input = array![[1.0, 2.0], [3.0, 4.0]];
    let output = if std::env::args().nth(2).as_deref() == Some("cuda") {
        let region = Region::create(&Device::new(0)?, "example", 1 << 20)?;
        let work =
            || double(server, &region, |view, at, size| region.parameters(view, at, size), &input);
        registered(server, &region.registration(), work)?
    } else {
        let region = SystemRegion::create_new(
            "example",
            &format!("/example-{}", std::process::id()),
            1 << 20,
        )?;
        let work =
            || double(server, &region, |view, at, size| region.parameters(view, at, size), &input);
        registered(server, &region.registration(), work)?
    };
    println!("{output}");
    Ok(())
}
