//! A PyTorch training job on its own allocator and on ours.

use anyhow::{Result, ensure};

use super::table::{Table, speed_up};
use super::{median, number, python};
use crate::capi;
use crate::replay::mebibytes;

pub fn run() -> Result<()> {
    let folder = capi::library()?.with_file_name("");
    let (mut theirs, mut ours) = (Vec::new(), Vec::new());
    for _ in 0..2 {
        theirs.push(python("torch_training.py", &[])?);
        ours.push(python("torch_training.py", &["--gpu-mem".as_ref(), folder.as_ref()])?);
    }
    let losses = &theirs[0]["losses"];
    let same = ours.iter().chain(&theirs).all(|run| run["losses"] == *losses);
    ensure!(same, "the losses differ: {} with ours, {losses} with PyTorch's", ours[0]["losses"]);

    let seconds = |runs: &[serde_json::Value], key: &str| -> Result<f64> {
        let times = runs.iter().flat_map(|run| run[key].as_array().into_iter().flatten());
        Ok(median(times.map(number).collect::<Result<_>>()?))
    };
    let mut table = Table::new(["", "ours", "PyTorch", "ours over PyTorch"]);
    for (name, key) in [("first epoch, ms", "first_epoch"), ("later epochs, ms", "later_epochs")] {
        let (ours, theirs) = (seconds(&ours, key)?, seconds(&theirs, key)?);
        table.row([
            name.into(),
            format!("{:.0}", ours * 1e3),
            format!("{:.0}", theirs * 1e3),
            speed_up(ours, theirs),
        ]);
    }
    let footprint = |run: &serde_json::Value| -> Result<String> {
        let (live, reserved) =
            (number(&run["peak_live_bytes"])?, number(&run["peak_reserved_bytes"])?);
        Ok(format!("{:.3} ({} live)", reserved / live, mebibytes(live as usize)))
    };
    table.row([
        "reserved/live".into(),
        footprint(&ours[0])?,
        footprint(&theirs[0])?,
        String::new(),
    ]);
    table.print(&format!(
        "Training in PyTorch; all {} losses are equal",
        losses.as_array().map_or(0, Vec::len)
    ));
    Ok(())
}
