//! Each driver call of the main paths fails in turn.

use gpu_core::{Device, ErrorKind, Result};
use gpu_mem::resource::{Async, Plain};
use gpu_mem::{PinnedBuffer, Pool};
use test_kit::{TestResult, sim, tests};

use crate::support::{MIB, filled, hold, streams};

tests! {
    [Sim] => [a_failed_call_gives_an_error_or_the_right_values, a_failed_growth_leaves_the_pool_as_it_was],
}

fn job(device: &Device) -> Result<Vec<u32>> {
    let (first, second) = (device.new_stream()?, device.new_stream()?);
    let pool = Pool::builder(device).max_size(6 * MIB).build()?;
    hold(&first)?;
    let mut values = filled(&pool, 6 * MIB, 1, &first)?.slice(..4)?.to_buffer(&first)?;
    let (graph, ()) = second.capture(|| {
        values.slice_mut(1..2)?.copy_from(&filled(&Async::new(device)?, 4, 2, &second)?, &second)
    })?;
    graph.launch(&second)?;
    values.slice_mut(2..3)?.copy_from(filled(&pool, 6 * MIB, 3, &second)?.slice(..1)?, &second)?;
    let mut plain = filled(&Plain::new(), 4, 0, &first)?;
    plain.copy_from_pinned(PinnedBuffer::from_slice(&[4], device)?, &first)?.wait()?;
    values.slice_mut(3..)?.copy_from(&plain, &second)?;
    pool.trim()?;
    values.to_host(&first)
}

fn a_failed_call_gives_an_error_or_the_right_values() -> TestResult {
    let (device, []) = streams()?;
    assert_eq!(job(&device)?, [1, 2, 3, 4]);
    let before = sim::calls("");
    job(&device)?;
    let (calls, mut errors) = (sim::calls("") - before, 0);
    for skip in 0..calls {
        sim::fail("cu", skip, 999);
        let outcome = job(&device);
        sim::fail("", 0, 0);
        errors += u64::from(outcome.is_err());
        assert!(
            outcome.as_ref().ok().is_none_or(|values| values == &[1, 2, 3, 4]),
            "call {skip}: {outcome:?}"
        );
    }
    assert!(errors > calls / 4, "{errors} of {calls}");
    Ok(())
}

fn a_failed_growth_leaves_the_pool_as_it_was() -> TestResult {
    let (device, [stream]) = streams()?;
    let pool = Pool::new(&device)?;
    for (call, skip) in [("cuMemCreate", 2), ("cuMemMap", 1), ("cuMemSetAccess", 0)] {
        sim::fail(call, skip, 999);
        assert_eq!(filled(&pool, 100 * MIB, 0, &stream).unwrap_err().kind(), ErrorKind::Driver);
        assert_eq!((pool.pool_size(), sim::live("bytes")), (0, 0), "{call}");
    }
    Ok(())
}
