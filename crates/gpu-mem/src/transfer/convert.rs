//! Checked conversion between number types.
#![forbid(unsafe_code)]

use gpu_core::Element;
use gpu_core::half::{bf16, f16};

/// A number that [`to_device_as`](crate::to_device_as) converts from and to: `bool`, the integers
/// of a fixed size, and the floats of 16 bits or more.
pub trait Numeric: Element + std::fmt::Debug + sealed::Widen {}

mod sealed {
    /// Holds every number exactly. Inlining removes it.
    #[derive(Clone, Copy, Debug)]
    pub enum Wide {
        Signed(i64),
        Unsigned(u64),
        Float(f64),
    }

    pub trait Widen: Sized {
        fn widen(self) -> Wide;
        fn narrow(wide: Wide) -> Option<Self>;
    }
}

use sealed::{Wide, Widen};

#[inline]
pub(super) fn convert<From: Numeric, To: Numeric>(value: From) -> Option<To> {
    To::narrow(value.widen())
}

macro_rules! numbers {
    ($($($type:ty),* => $variant:ident, |$wide:ident| $narrow:expr;)*) => {$($(
        impl Numeric for $type {}

        impl Widen for $type {
            #[inline]
            fn widen(self) -> Wide {
                Wide::$variant(self.into())
            }

            #[inline]
            fn narrow($wide: Wide) -> Option<Self> {
                $narrow
            }
        }
    )*)*};
}

numbers! {
    i8, i16, i32, i64 => Signed, |wide| whole(wide);
    u8, u16, u32, u64 => Unsigned, |wide| whole(wide);
    bool => Unsigned, |wide| whole::<u8>(wide).filter(|bit| *bit <= 1).map(|bit| bit == 1);
    f64 => Float, |wide| Some(nearest_f64(wide));
    f32 => Float, |wide| match wide {
        Wide::Signed(value) => Some(value as f32),
        Wide::Unsigned(value) => Some(value as f32),
        Wide::Float(value) => Some(value as f32).filter(|it| it.is_finite() == value.is_finite()),
    };
    f16, bf16 => Float, |wide| {
        let value = nearest_f64(wide);
        Some(Self::from_f64(value)).filter(|it| it.is_finite() == value.is_finite())
    };
}

#[inline]
fn whole<T: TryFrom<i128>>(wide: Wide) -> Option<T> {
    match wide {
        Wide::Signed(value) => T::try_from(value.into()).ok(),
        Wide::Unsigned(value) => T::try_from(value.into()).ok(),
        Wide::Float(value) => T::try_from(value as i128).ok().filter(|_| value.fract() == 0.0),
    }
}

#[inline]
fn nearest_f64(wide: Wide) -> f64 {
    match wide {
        Wide::Signed(value) => value as f64,
        Wide::Unsigned(value) => value as f64,
        Wide::Float(value) => value,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_round_and_keep_their_specials() {
        assert_eq!(convert::<f64, f32>(0.1), Some(0.1));
        assert_eq!(convert::<u64, f32>(u64::MAX), Some(1.844_674_4e19));
        assert_eq!(convert::<f64, f16>(f64::INFINITY), Some(f16::INFINITY));
        assert!(convert::<f32, bf16>(f32::NAN).unwrap().is_nan());
        assert_eq!(convert::<bool, f32>(true), Some(1.0));
        assert_eq!(convert::<f32, i8>(-128.0), Some(-128));
    }

    #[test]
    fn what_does_not_fit_is_refused() {
        assert_eq!(convert::<i32, u8>(256), None);
        assert_eq!(convert::<i32, u64>(-1), None);
        assert_eq!(convert::<f32, i32>(1.5), None);
        assert_eq!(convert::<f32, i32>(f32::NAN), None);
        assert_eq!(convert::<f64, i64>(f64::INFINITY), None);
        assert_eq!(convert::<f64, f32>(1e39), None);
        assert_eq!(convert::<i32, f16>(70_000), None);
        assert_eq!(convert::<u8, bool>(2), None);
    }
}
