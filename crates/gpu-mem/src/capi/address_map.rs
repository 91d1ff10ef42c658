//! A map from addresses that costs one multiplication and one cache line, for most of them.
#![forbid(unsafe_code)]

use rustc_hash::FxHashMap;

/// Several times the live blocks of a training job.
const BUCKETS: usize = 8192;

/// Each address has one bucket. Only those that find it taken go to a hash map, whose probing and
/// tombstones would otherwise be a third of an allocation's time.
pub(super) struct AddressMap<V> {
    buckets: Box<[Option<(u64, V)>]>,
    displaced: FxHashMap<u64, V>,
}

#[inline]
fn bucket_of(address: u64) -> usize {
    // Fibonacci hashing, since many addresses are far more aligned than they need be.
    (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BUCKETS.ilog2())) as usize
}

impl<V> Default for AddressMap<V> {
    fn default() -> Self {
        Self { buckets: (0..BUCKETS).map(|_| None).collect(), displaced: FxHashMap::default() }
    }
}

impl<V> AddressMap<V> {
    /// `address` is not in the map yet. Its value is made in place, which saves copying it.
    #[inline]
    pub(super) fn insert(&mut self, address: u64, value: impl FnOnce() -> V) {
        match &mut self.buckets[bucket_of(address)] {
            bucket @ None => *bucket = Some((address, value())),
            Some(_) => drop(self.displaced.insert(address, value())),
        }
    }

    /// Removes an address that is in its own bucket, if its value is `wanted`.
    #[inline]
    pub(super) fn remove_quickly(
        &mut self,
        address: u64,
        wanted: impl Fn(&V) -> bool,
    ) -> Option<V> {
        let bucket = &mut self.buckets[bucket_of(address)];
        bucket.take_if(|(held, value)| *held == address && wanted(value)).map(|(_, value)| value)
    }

    pub(super) fn remove(&mut self, address: u64) -> Option<V> {
        self.remove_quickly(address, |_| true).or_else(|| self.displaced.remove(&address))
    }

    pub(super) fn get_mut(&mut self, address: u64) -> Option<&mut V> {
        match &mut self.buckets[bucket_of(address)] {
            Some((held, value)) if *held == address => Some(value),
            _ => self.displaced.get_mut(&address),
        }
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &V> {
        self.buckets.iter().flatten().map(|(_, value)| value).chain(self.displaced.values())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_that_share_a_bucket_are_kept_apart() {
        let (mut map, addresses) = (AddressMap::default(), (0..3 * BUCKETS as u64).map(|n| n << 8));
        addresses.clone().for_each(|address| map.insert(address, || !address));
        assert_eq!(map.values().count(), 3 * BUCKETS);
        for address in addresses {
            assert_eq!(map.get_mut(address).copied(), Some(!address));
            assert_eq!(map.remove(address), Some(!address));
            assert_eq!(map.remove(address), None);
        }
        assert_eq!(map.values().count(), 0);
    }
}
