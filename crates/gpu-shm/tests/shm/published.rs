//! Publishing tensors, and following their versions.

use std::io::Read;
use std::time::Duration;

use gpu_core::{DType, Device, ErrorKind, Result};
use gpu_dlpack::Tensor;
use gpu_shm::Peers;
use gpu_shm::published::{Draft, Publisher, Reader, TensorSet};
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions};
use test_kit::peer::{Peer, role, unique};
use test_kit::support::{hold, streams};
use test_kit::{TestResult, assert_fails, sim, tests};

use crate::fork::in_child;

tests! {
    [] => [
        tensors_arrive_as_they_were_drafted,
        a_reader_moves_when_it_chooses,
        a_version_goes_with_its_last_holder,
        a_reader_follows_the_name_and_never_goes_back,
        a_draft_beyond_the_limits_is_refused,
        a_stopped_publisher_is_not_waited_for,
        a_full_queue_is_not_waited_for,
        running_out_of_descriptors_passes,
        a_forked_child_leaves_both_ends_alone,
        a_host_draft_with_a_view_is_given_back,
    ],
    [Driver] => [publishing_waits_for_the_writes, a_draft_in_a_graph_is_given_back],
    [Sim] => [
        a_thousand_tensors_are_one_mapping,
        a_failed_mapping_is_tried_again,
        nothing_is_offered_unless_the_writes_have_ended,
    ],
    [Root] => [only_the_same_user_attaches_by_default],
}

/// Running into it fails the test.
pub const PATIENCE: Duration = Duration::from_secs(60);
const WORDS: usize = 1000;

/// Three tensors, of which every word is `value`.
pub fn draft_of(device: Option<Device>, value: u64) -> Result<Draft> {
    let tensors = ["a", "b", "c"].map(|name| (name, DType::U64, [WORDS]));
    let draft = match device {
        Some(device) => Draft::on_device(&device, tensors)?,
        None => Draft::on_host(tensors)?,
    };
    for tensor in draft.tensors() {
        tensor.write(0, &[&[value; WORDS]])?;
    }
    Ok(draft)
}

/// The value of such a draft. It asserts that the set has no other.
pub fn value_of(set: &TensorSet) -> u64 {
    let read = |name| set.tensor(name).unwrap().read::<u64, _>(0, WORDS).unwrap();
    let words = Vec::from_iter(["a", "b", "c"].into_iter().flat_map(read));
    assert!(words.iter().all(|word| *word == words[0]), "version {} is mixed", set.version());
    words[0]
}

pub fn next(reader: &mut Reader) -> Result<TensorSet> {
    Ok(reader.receive_timeout(PATIENCE)?.expect("it hangs"))
}

fn tensors_arrive_as_they_were_drafted() -> TestResult {
    let tensors: [(&str, DType, &[usize]); 4] = [
        ("layer.0/poids é", DType::I16, &[2, 3]),
        ("empty", DType::F32, &[0, 7]),
        ("packed", DType::U4, &[3]),
        ("scalar", DType::F64, &[]),
    ];
    let (mut publisher, draft) = (Publisher::bind(&unique(0))?, Draft::on_host(tensors)?);
    draft.tensors()[0].write(0, &[&[1i16, 2, 3, 4, 5, 6]])?;
    draft.tensor("scalar")?.write(0, &[&[0.5f64]])?;
    assert_fails!(draft.tensor("packed")?.write(0, &[&[0u8; 3]]), OutOfBounds);
    for set in [publisher.publish(draft)?, next(&mut Reader::connect(&unique(0))?)?] {
        let found = set.tensors().iter().map(|it| (it.name(), it.dtype(), it.shape()));
        assert_eq!((Vec::from_iter(found), set.version(), set.device()), (tensors.into(), 1, None));
        let sizes = Vec::from_iter(set.tensors().iter().map(|it| it.size_in_bytes()));
        assert_eq!(sizes, [12, 0, 2, 8]);
        assert!(set.tensors().iter().all(|it| it.host_ptr().unwrap().addr() % 256 == 0));
        assert_eq!(set.tensors()[0].read::<i16, _>(0, 6)?.to_vec(), [1, 2, 3, 4, 5, 6]);
        assert!(assert_fails!(set.tensor("absent"), NotFound).contains("\"absent\""));

        let scalar = set.tensor("scalar")?;
        assert_fails!(scalar.write(0, &[&[0u8]]), PermissionDenied);
        assert_fails!(scalar.take_slot(1), Unsupported);
        let view = Tensor::from_region(scalar, 0, scalar.dtype(), scalar.shape())?;
        drop(set);
        assert!(view.is_read_only() && view.to_host_array::<f64>()?.sum() == 0.5);
    }
    publisher.publish(Draft::on_host(tensors.into_iter().take(0))?)?;
    assert!(next(&mut Reader::connect(&unique(0))?)?.tensors().is_empty());
    Ok(())
}

fn a_reader_moves_when_it_chooses() -> TestResult {
    assert_fails!(Reader::connect(&unique(0)), NotFound);
    let mut publisher = Publisher::bind(&unique(0))?;
    assert_fails!(Publisher::bind(&unique(0)), AlreadyExists);
    let mut reader = Reader::connect(&unique(0))?;
    assert!(reader.receive_timeout(Duration::from_millis(2))?.is_none());
    let waiting = std::thread::spawn(move || (reader.receive(), reader));
    publisher.publish(draft_of(None, 10)?)?;
    let (first, mut reader) = waiting.join().unwrap();
    assert!(reader.try_receive()?.is_none());

    for value in [20, 30] {
        publisher.publish(draft_of(None, value)?)?;
    }
    let (first, third) = (first?, next(&mut reader)?);
    assert_eq!([first, third].map(|it| (it.version(), value_of(&it))), [(1, 10), (3, 30)]);
    assert!(reader.try_receive()?.is_none());
    Ok(())
}

fn a_version_goes_with_its_last_holder() -> TestResult {
    // The kernel ends a watch when the file is freed, wherever its last descriptor was.
    let watcher = rustix::fs::inotify::init(rustix::fs::inotify::CreateFlags::empty())?;
    let watched_draft = || {
        let draft = draft_of(None, 0).unwrap();
        let open = std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|it| it.path());
        let memfds = open.filter(|it| {
            let is_memfd =
                it.read_link().is_ok_and(|it| it.starts_with("/memfd:gpu-shm (deleted)"));
            is_memfd && it.metadata().is_ok_and(|it| it.len() > 3 * 8 * WORDS as u64)
        });
        for path in memfds {
            rustix::fs::inotify::add_watch(
                &watcher,
                path,
                rustix::fs::inotify::WatchFlags::DELETE_SELF,
            )
            .unwrap();
        }
        draft
    };
    let path = format!("/proc/self/fdinfo/{}", std::os::fd::AsRawFd::as_raw_fd(&watcher));
    let alive = || std::fs::read_to_string(&path).unwrap().matches("inotify wd").count();

    let mut publisher = Publisher::bind(&unique(0))?;
    let (mut reader, _idle) = (Reader::connect(&unique(0))?, Reader::connect(&unique(0))?);
    publisher.publish(watched_draft())?;
    let first = next(&mut reader)?;
    let view = Tensor::from_region(first.tensor("a")?, 0, DType::U8, &[1])?;
    for _ in 0..5 {
        publisher.publish(watched_draft())?;
    }
    drop(first);
    assert_eq!(alive(), 2);
    drop(view);
    assert_eq!(alive(), 1);
    drop(publisher);
    assert_eq!(alive(), 0);
    Ok(())
}

fn a_reader_follows_the_name_and_never_goes_back() -> TestResult {
    let mut publisher = Publisher::bind(&unique(0))?;
    let mut reader = Reader::connect(&unique(0))?;
    let old = publisher.publish(draft_of(None, 10)?)?;
    publisher.publish(draft_of(None, 20)?)?;
    assert_fails!(publisher.republish(&old), InvalidInput);
    let held = next(&mut reader)?;
    drop(publisher);
    assert_fails!(reader.receive(), Disconnected);
    assert_fails!(reader.try_receive(), Disconnected);

    // A holder that lagged behind takes over, so there come to be two versions 2.
    let mut publisher = Publisher::bind(&unique(0))?;
    publisher.republish(&old)?;
    assert_eq!(value_of(&next(&mut Reader::connect(&unique(0))?)?), 10);
    assert!(reader.try_receive()?.is_none());
    publisher.publish(draft_of(None, 30)?)?;
    let second = next(&mut reader)?;

    // One starts afresh before the reader has noticed.
    drop(publisher);
    let mut publisher = Publisher::bind(&unique(0))?;
    publisher.publish(draft_of(None, 40)?)?;
    let sets = [held, second, next(&mut reader)?];
    assert_eq!(sets.map(|it| (it.version(), value_of(&it))), [(2, 20), (2, 30), (1, 40)]);
    Ok(())
}

fn a_draft_beyond_the_limits_is_refused() -> TestResult {
    let one = |name: &str, dtype, shape: &[usize]| Draft::on_host([(name, dtype, shape)]);
    one(&"n".repeat(1024), DType::U8, &[1; 64])?;
    assert_fails!(one(&"n".repeat(1025), DType::U8, &[]), InvalidInput);
    assert_fails!(one("", DType::U8, &[]), InvalidInput);
    assert!(assert_fails!(one("w", DType::U8, &[1; 65]), InvalidInput).contains("\"w\""));
    assert_fails!(one("w", DType::Bytes, &[1]), InvalidInput);
    assert_fails!(one("w", DType::F64, &[1 << 62]), InvalidInput);
    assert_fails!(one("w", DType::U8, &[1 << 40, 1 << 40]), Overflow);
    assert_fails!(Draft::on_host(["a", "b"].map(|it| (it, DType::U8, [1 << 40]))), InvalidInput);
    assert!(
        assert_fails!(Draft::on_host([("w", DType::U8, [1]); 2]), InvalidInput).contains("two")
    );
    assert_fails!(Publisher::bind(&"n".repeat(108)), InvalidInput);
    Ok(())
}

fn a_stopped_publisher_is_not_waited_for() -> TestResult {
    if let Some(name) = role() {
        let mut publisher = Publisher::bind(&name)?;
        publisher.publish(draft_of(None, 7)?)?;
        println!("ready");
        return Ok(std::io::stdin().read_exact(&mut [0])?);
    }
    let mut peer = Peer::again(unique(0))?;
    peer.line()?;
    // Readers are greeted in order, so the first has been once the second has a version.
    let mut greeted = Reader::connect(&unique(0))?;
    next(&mut Reader::connect(&unique(0))?)?;
    let id = Pid::from_child(&peer.0);
    rustix::process::kill_process(id, Signal::STOP)?;
    rustix::process::waitpid(Some(id), WaitOptions::UNTRACED)?;
    let mut waiting = Reader::connect(&unique(0))?;
    assert!(greeted.try_receive()?.is_none() && waiting.try_receive()?.is_none());
    rustix::process::kill_process(id, Signal::CONT)?;
    assert_eq!([next(&mut greeted)?, next(&mut waiting)?].map(|it| value_of(&it)), [7, 7]);
    Ok(())
}

fn a_full_queue_is_not_waited_for() -> TestResult {
    let stalled = gpu_shm::Listener::bind(&unique(0))?;
    rustix::net::listen(&stalled, 1)?;
    let mut queued = Vec::new();
    let refusal = loop {
        match Reader::connect(&unique(0)) {
            Ok(reader) if queued.len() < 100 => queued.push(reader),
            other => break other,
        }
    };
    assert!(assert_fails!(refusal, TimedOut).contains("stopped accepting"));
    // A reader that has been cut off connects again, and finds the queue full.
    drop(stalled.accept()?);
    let _last = Reader::connect(&unique(0))?;
    assert!(queued[0].try_receive()?.is_none());
    Ok(())
}

fn running_out_of_descriptors_passes() -> TestResult {
    let mut publisher = Publisher::bind(&unique(0))?;
    publisher.publish(draft_of(None, 7)?)?;
    let limit = Rlimit { current: Some(64), ..rustix::process::getrlimit(Resource::Nofile) };
    rustix::process::setrlimit(Resource::Nofile, limit)?;
    let mut files = Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
    // The reader takes the last descriptor, so the publisher cannot accept it.
    files.pop();
    let mut reader = Reader::connect(&unique(0))?;
    assert!(reader.try_receive()?.is_none());
    drop(files);
    assert_eq!(value_of(&next(&mut reader)?), 7);
    Ok(())
}

fn a_forked_child_leaves_both_ends_alone() -> TestResult {
    let mut publisher = Publisher::bind(&unique(0))?;
    let mut reader = Reader::connect(&unique(0))?;
    publisher.publish(draft_of(None, 1)?)?;
    next(&mut reader)?;
    publisher.publish(draft_of(None, 2)?)?;
    let (mut publisher, mut reader) =
        in_child((publisher, reader), |(mut publisher, mut reader)| {
            assert_fails!(publisher.publish(draft_of(None, 9).unwrap()), Unsupported);
            drop(publisher);
            assert_eq!(value_of(&next(&mut reader).unwrap()), 2);
        });
    assert_eq!(value_of(&next(&mut reader)?), 2);
    publisher.publish(draft_of(None, 3)?)?;
    assert_eq!(value_of(&next(&mut reader)?), 3);
    Ok(())
}

fn a_host_draft_with_a_view_is_given_back() -> TestResult {
    let (mut publisher, draft) = (Publisher::bind(&unique(0))?, draft_of(None, 7)?);
    let view = Tensor::from_region(draft.tensor("b")?, 0, DType::U8, &[1])?;
    let (error, draft) = publisher.publish(draft).unwrap_err().into_parts();
    assert_eq!(error.kind(), ErrorKind::Busy);
    assert!(Reader::connect(&unique(0))?.try_receive()?.is_none());
    drop(view);
    let set = publisher.publish(draft)?;
    assert_eq!((set.version(), value_of(&set)), (1, 7));
    // No mapping is left that could write it.
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let ours = maps.lines().filter(|line| line.contains("memfd:gpu-shm"));
    assert_eq!(Vec::from_iter(ours.map(|line| line.split(' ').nth(1))), [Some("r--s")]);
    Ok(())
}

fn publishing_waits_for_the_writes() -> TestResult {
    let ((device, [stream]), mut publisher) = (streams()?, Publisher::bind(&unique(0))?);
    let mut reader = Reader::connect(&unique(0))?;
    let draft = draft_of(Some(device), 0)?;
    hold(&stream)?;
    for tensor in draft.tensors() {
        tensor.slice_mut::<u8>(0, tensor.size_in_bytes())?.fill(0xff, &stream)?;
    }
    let reading = std::thread::spawn(move || next(&mut reader).map(|set| value_of(&set)));
    let set = publisher.publish(draft)?;
    assert_eq!((reading.join().unwrap()?, value_of(&set)), (u64::MAX, u64::MAX));
    assert_eq!(set.device(), Some(device));
    assert_fails!(set.tensor("a")?.slice_mut::<u8>(0, 1), PermissionDenied);
    Ok(())
}

fn a_draft_in_a_graph_is_given_back() -> TestResult {
    let ((device, [stream]), mut publisher) = (streams()?, Publisher::bind(&unique(0))?);
    let draft = draft_of(Some(device), 7)?;
    let graph = stream.capture(|| draft.tensor("c")?.slice_mut(0, 1)?.fill(0u32, &stream))?;
    let (error, draft) = publisher.publish(draft).unwrap_err().into_parts();
    assert!(error.kind() == ErrorKind::Busy && error.to_string().contains("graph"), "{error}");
    drop(graph);
    assert_eq!(value_of(&publisher.publish(draft)?), 7);
    Ok(())
}

fn a_thousand_tensors_are_one_mapping() -> TestResult {
    let tensors = (0..1000).map(|index| (format!("layer.{index}"), DType::F32, [100]));
    let mut publisher = Publisher::bind(&unique(0))?;
    publisher.publish(Draft::on_device(&Device::new(0)?, tensors)?)?;
    let calls = || ["cuMemCreate", "cuMemAlloc", "cuMemcpy", "cuMemMap"].map(sim::calls);
    let [created, allocated, copied, mapped] = calls();
    assert_eq!(next(&mut Reader::connect(&unique(0))?)?.tensors().len(), 1000);
    assert_eq!(calls(), [created, allocated, copied, mapped + 1]);
    Ok(())
}

fn a_failed_mapping_is_tried_again() -> TestResult {
    const OUT_OF_MEMORY: u32 = 2;
    let (mut publisher, draft) =
        (Publisher::bind(&unique(0))?, draft_of(Some(Device::new(0)?), 7)?);
    sim::fail("cuMemMap", 0, OUT_OF_MEMORY);
    let (error, draft) = publisher.publish(draft).unwrap_err().into_parts();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    publisher.publish(draft)?;
    let mut reader = Reader::connect(&unique(0))?;
    sim::fail("cuMemMap", 0, OUT_OF_MEMORY);
    assert_fails!(reader.receive(), OutOfMemory);
    let set = next(&mut reader)?;
    assert_eq!((set.version(), value_of(&set)), (1, 7));
    Ok(())
}

fn nothing_is_offered_unless_the_writes_have_ended() -> TestResult {
    const INVALID_VALUE: u32 = 1;
    let ((device, [stream]), mut publisher) = (streams()?, Publisher::bind(&unique(0))?);
    let draft = draft_of(Some(device), 7)?;
    draft.tensor("c")?.slice_mut(0, 1)?.fill(0u32, &stream)?;
    sim::fail("cuEventSynchronize", 0, INVALID_VALUE);
    assert_fails!(publisher.publish(draft), Driver);
    assert!(Reader::connect(&unique(0))?.try_receive()?.is_none());
    Ok(())
}

fn only_the_same_user_attaches_by_default() -> TestResult {
    const NOBODY: u32 = 65_534;
    let attach_as_nobody = |name: String, peers| {
        let attach = move || {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(NOBODY)).unwrap();
            next(&mut Reader::connect_for(&name, peers)?)
        };
        std::thread::spawn(attach).join().unwrap()
    };
    let mut strict = Publisher::bind(&unique(0))?;
    let mut open = Publisher::bind_for(&unique(1), Peers::AlsoUser(NOBODY))?;
    open.republish(&strict.publish(draft_of(None, 7)?)?)?;
    assert_fails!(attach_as_nobody(unique(0), Peers::SameUser), PermissionDenied);
    assert!(
        assert_fails!(attach_as_nobody(unique(0), Peers::Anyone), Disconnected).contains("user")
    );
    assert_eq!(value_of(&attach_as_nobody(unique(1), Peers::AlsoUser(0))?), 7);
    assert_eq!(value_of(&next(&mut Reader::connect(&unique(0))?)?), 7);
    Ok(())
}
