//! The heap against a model that keeps the state of every unit.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cell {
    Absent,
    Free,
    Live,
}

const UNITS: usize = 2048;

struct Model {
    cells: Vec<Cell>,
    live: Vec<(BlockId, Range<u64>)>,
}

impl Model {
    fn change(&mut self, range: &Range<u64>, from: Cell, to: Cell) {
        let cells = &mut self.cells[(range.start / UNIT) as usize..(range.end / UNIT) as usize];
        assert!(cells.iter().all(|cell| *cell == from), "{range:?} is not all {from:?}");
        cells.fill(to);
    }

    fn runs(&self, of: Cell) -> Vec<Range<u64>> {
        let mut end = 0;
        let ranges = self.cells.chunk_by(PartialEq::eq).map(|run| {
            let start = end;
            end += run.len() as u64 * UNIT;
            (run[0], start..end)
        });
        ranges.filter(|(cell, _)| *cell == of).map(|(_, range)| range).collect()
    }

    fn is_absent(&self, offset: Option<u64>) -> bool {
        offset.is_some_and(|offset| {
            self.cells.get((offset / UNIT) as usize).is_none_or(|cell| *cell == Cell::Absent)
        })
    }
}

fn step(heap: &mut Heap, model: &mut Model, (action, pick, units): (u8, usize, u64)) {
    let size = units * UNIT;
    let bin_of = |size| bin_of(units_of(size).unwrap());
    let (free, absent) = (model.runs(Cell::Free), model.runs(Cell::Absent));
    let best = free.iter().map(|run| run.end - run.start).filter(|len| *len >= size).min();
    if !(3..=6).contains(&action) {
        heap.merge_recent();
        assert_same(heap, model);
    }
    match action {
        0..=2 => match heap.allocate_thoroughly(size) {
            Some((id, offset)) => {
                let run = free.iter().find(|run| run.start == offset).expect("a run's low end");
                let overlooked = bin_of(best.unwrap()) == bin_of(size);
                assert!(overlooked || bin_of(run.end - run.start) == bin_of(best.unwrap()));
                model.change(&(offset..offset + size), Cell::Free, Cell::Live);
                model.live.push((id, offset..offset + size));
            }
            None => assert_eq!(best, None),
        },
        3 => {
            let units = units as Units;
            if let Some((id, offset)) =
                heap.take_from_fast_bin(units).or_else(|| heap.allocate(units))
            {
                model.change(&(offset..offset + size), Cell::Free, Cell::Live);
                model.live.push((id, offset..offset + size));
            }
        }
        4..=6 if !model.live.is_empty() => {
            let (id, range) = model.live.swap_remove(pick % model.live.len());
            if heap.free_to_fast_bin(id, units_of(range.end - range.start).unwrap()).is_none() {
                heap.free_soon(id);
            }
            model.change(&range, Cell::Live, Cell::Free);
        }
        7 | 8 if !absent.is_empty() => {
            let run = &absent[pick % absent.len()];
            let start = (run.start + (pick as u64 % 3) * size).min(run.end - UNIT);
            let range = start..(start + 4 * size).min(run.end);
            heap.add(range.clone());
            model.change(&range, Cell::Absent, Cell::Free);
        }
        _ => {
            if let Some(id) = heap.any_fit(size) {
                model.change(&heap.remove(id), Cell::Free, Cell::Absent);
            }
        }
    }
}

fn assert_same(heap: &Heap, model: &Model) {
    let ranges = |ids: &mut dyn Iterator<Item = BlockId>| {
        let mut ranges: Vec<_> = ids.map(|id| heap.range(id)).collect();
        ranges.sort_by_key(|range| range.start);
        ranges.dedup();
        ranges
    };
    let mut free = model.runs(Cell::Free);
    assert_eq!(ranges(&mut heap.free_blocks(UNIT)), free);
    assert_eq!(heap.blocks().count(), free.len() + model.live.len());
    free.retain(|run| model.is_absent(run.start.checked_sub(1)) || model.is_absent(Some(run.end)));
    assert_eq!(ranges(&mut heap.edges()), free);
    let owned = model.cells.iter().filter(|cell| **cell != Cell::Absent).count();
    assert_eq!(heap.owned_bytes(), owned as u64 * UNIT);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(200)
    })]

    #[test]
    fn agrees_with_a_naive_model(
        steps in prop::collection::vec((0..10u8, any::<usize>(), prop_oneof![1..8u64, 1..400u64]), 1..200),
        is_crowded: bool,
    ) {
        let mut heap = Heap::default();
        if is_crowded {
            heap.nodes.resize(delay::CROWDED + 1, heap.nodes[0]);
        }
        let mut model = Model { cells: vec![Cell::Absent; UNITS], live: Vec::new() };
        for one in steps {
            step(&mut heap, &mut model, one);
        }
        heap.merge_recent();
        assert_same(&heap, &model);
    }

    #[test]
    fn classes_grow_with_size(units in 1..Units::MAX, shift in 0..Units::BITS) {
        let units = (units >> shift).max(1);
        prop_assert!(matches!(bin_of(units + 1) - bin_of(units), 0 | 1));
    }
}

#[test]
fn sizes_are_exact_between_gaps_that_no_node_can_measure() {
    let (mut heap, far, size) = (Heap::default(), (1 << 61) + 3 * UNIT, 1 << 39);
    for _ in 0..2 {
        heap.add(far..far + size);
        heap.add(UNIT..2 * UNIT);
        assert_eq!(
            heap.allocate_thoroughly(size + UNIT).or(heap.allocate_thoroughly(1 << 40)),
            None
        );
        let (id, offset) = heap.allocate_thoroughly(size).unwrap();
        assert_eq!((offset, heap.remove(id)), (far, far..far + size));
        assert_eq!(heap.remove(heap.any_fit(UNIT).unwrap()), UNIT..2 * UNIT);
        assert_eq!((heap.owned_bytes(), heap.gaps.len()), (0, 1));
    }
}
