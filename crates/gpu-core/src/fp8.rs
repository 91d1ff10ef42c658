//! Eight-bit floats, as storage: kernels do the arithmetic.

use half::f16;

macro_rules! fp8 {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        // SAFETY: it is a transparent wrapper of a `u8`, for which zero is valid.
        unsafe impl bytemuck::Zeroable for $name {}
        // SAFETY: it is a transparent wrapper of a `u8`, for which all bits are valid.
        unsafe impl bytemuck::Pod for $name {}

        impl $name {
            /// The number with these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its bits.
            pub const fn to_bits(self) -> u8 {
                self.0
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    };
}

fp8! {
    /// An 8-bit float with 4 exponent bits, 3 mantissa bits and no infinity: `__nv_fp8_e4m3`.
    ///
    /// It is for storage, and has no arithmetic on the host.
    ///
    /// ```
    /// assert_eq!(gpu_core::F8E4M3FN::from_bits(0x7e).to_f32(), 448.0);
    /// ```
    F8E4M3FN
}

fp8! {
    /// An 8-bit float with 5 exponent bits and 2 mantissa bits: `__nv_fp8_e5m2`.
    ///
    /// It is for storage, and has no arithmetic on the host.
    ///
    /// ```
    /// assert_eq!(gpu_core::F8E5M2::from_bits(0x3c).to_f32(), 1.0);
    /// ```
    F8E5M2
}

impl F8E4M3FN {
    /// Converts it to an `f32`, which is exact.
    pub fn to_f32(self) -> f32 {
        let (sign, magnitude) = (u16::from(self.0 & 0x80), u16::from(self.0 & 0x7f));
        if magnitude == 0x7f {
            return f32::NAN;
        }
        // The same fields in an f16, whose exponent bias is larger by eight.
        f16::from_bits(sign << 8 | magnitude << 7).to_f32() * 256.0
    }
}

impl F8E5M2 {
    /// Converts it to an `f32`, which is exact.
    pub fn to_f32(self) -> f32 {
        f16::from_bits(u16::from(self.0) << 8).to_f32()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extremes_have_their_values() {
        let e4m3 = |bits| F8E4M3FN::from_bits(bits).to_f32();
        assert_eq!([0x38, 0x7e, 0xfe, 0x01].map(e4m3), [1.0, 448.0, -448.0, 1.0 / 512.0]);
        assert!(e4m3(0xff).is_nan());
        let e5m2 = |bits| F8E5M2::from_bits(bits).to_f32();
        assert_eq!([0x3c, 0x7b, 0x7c].map(e5m2), [1.0, 57344.0, f32::INFINITY]);
    }
}
