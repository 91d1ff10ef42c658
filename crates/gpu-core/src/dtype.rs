//! Element types, and the Rust types that stand for them.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};
use half::{bf16, f16};
use num_complex::Complex;

use crate::{F8E4M3FN, F8E5M2, Result, fail};

/// A type that device memory can hold.
///
/// It is implemented for every [`bytemuck::Pod`] type, yours too, and for types such as `bool`
/// whose bits are checked on the way to the host. bytemuck's feature `derive` gives the macros:
///
/// ```
/// #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Point {
///     x: f32,
///     y: f32,
/// }
///
/// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// let point = Point { x: 1.0, y: 2.0 };
/// let points = gpu_mem::Buffer::filled(2, point, &stream)?;
/// assert_eq!(points.to_host(&stream)?, [point; 2]);
/// # Ok::<(), gpu_core::Error>(())
/// ```
pub trait DeviceCopy: NoUninit + CheckedBitPattern + Send + Sync {}

impl<T: NoUninit + CheckedBitPattern + Send + Sync> DeviceCopy for T {}

/// A Rust number type that can be a tensor's element, such as `f32` or [`half::f16`].
pub trait Element: DeviceCopy + Zeroable + sealed::Sealed {
    /// The [`DType`] that stands for this type at run time.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident $(($rust:ty))? $([$bits:literal])?, $name:literal, $triton:expr;)*) => {
        /// The type of a tensor's elements, as a value at run time.
        ///
        /// ```
        /// use gpu_core::{DType, Element};
        ///
        /// assert_eq!(f32::DTYPE, DType::F32);
        /// assert_eq!((DType::BF16.name(), DType::BF16.size_in_bytes()), ("bfloat16", Some(2)));
        /// assert_eq!(DType::I4.size_in_bits(), Some(4));
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $(#[doc = concat!("`", stringify!($rust), "`.")])? $variant,)*
        }

        impl DType {
            /// Every type. Later releases may add more.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name in PyTorch and numpy, such as `float32`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// Its name in Triton's protocol, such as `FP32`, if Triton has the type.
            pub const fn triton_name(self) -> Option<&'static str> {
                match self { $(Self::$variant => $triton,)* }
            }

            /// The size of one element in bits, or `None` for [`Bytes`](Self::Bytes), whose size
            /// varies.
            pub const fn size_in_bits(self) -> Option<usize> {
                match self {
                    $($(Self::$variant => Some(8 * size_of::<$rust>()),)?)*
                    $($(Self::$variant => Some($bits),)?)*
                    Self::Bytes => None,
                }
            }
        }

        $($(
            impl sealed::Sealed for $rust {}
            impl Element for $rust {
                const DTYPE: DType = DType::$variant;
            }
        )?)*
    };
}

dtypes! {
    Bool(bool), "bool", Some("BOOL");
    I8(i8), "int8", Some("INT8");
    I16(i16), "int16", Some("INT16");
    I32(i32), "int32", Some("INT32");
    I64(i64), "int64", Some("INT64");
    U8(u8), "uint8", Some("UINT8");
    U16(u16), "uint16", Some("UINT16");
    U32(u32), "uint32", Some("UINT32");
    U64(u64), "uint64", Some("UINT64");
    F16(f16), "float16", Some("FP16");
    BF16(bf16), "bfloat16", Some("BF16");
    F32(f32), "float32", Some("FP32");
    F64(f64), "float64", Some("FP64");
    Complex64(Complex<f32>), "complex64", None;
    Complex128(Complex<f64>), "complex128", None;
    F8E4M3FN(F8E4M3FN), "float8_e4m3fn", None;
    F8E5M2(F8E5M2), "float8_e5m2", None;
    /// A complex number made of two `f16`.
    Complex32[32], "complex32", None;
    /// 3 exponent and 4 mantissa bits.
    F8E3M4[8], "float8_e3m4", None;
    /// 4 exponent and 3 mantissa bits, with infinities. The usual one is [`Self::F8E4M3FN`].
    F8E4M3[8], "float8_e4m3", None;
    /// As [`Self::F8E4M3FNUZ`], with an exponent bias of 11.
    F8E4M3B11FNUZ[8], "float8_e4m3b11fnuz", None;
    /// 4 exponent and 3 mantissa bits, with no infinity or negative zero.
    F8E4M3FNUZ[8], "float8_e4m3fnuz", None;
    /// 5 exponent and 2 mantissa bits, with no infinity or negative zero.
    F8E5M2FNUZ[8], "float8_e5m2fnuz", None;
    /// A power of two: 8 exponent bits, with no sign or mantissa.
    F8E8M0FNU[8], "float8_e8m0fnu", None;
    /// 2 exponent and 3 mantissa bits.
    F6E2M3FN[6], "float6_e2m3fn", None;
    /// 3 exponent and 2 mantissa bits.
    F6E3M2FN[6], "float6_e3m2fn", None;
    /// 2 exponent bits and 1 mantissa bit.
    F4E2M1FN[4], "float4_e2m1fn", None;
    /// An integer from -8 to 7.
    I4[4], "int4", None;
    /// An integer from 0 to 15.
    U4[4], "uint4", None;
    /// Triton's byte strings: each element is a little-endian `u32` length, then its bytes.
    Bytes, "bytes", Some("BYTES");
}

impl DType {
    /// The size of one element in bytes, or `None` if that varies or is not a whole number.
    pub const fn size_in_bytes(self) -> Option<usize> {
        match self.size_in_bits() {
            Some(bits) if bits % 8 == 0 => Some(bits / 8),
            _ => None,
        }
    }

    /// The type that Triton's protocol calls `name`, such as `FP32`.
    ///
    /// # Errors
    /// `InvalidInput` for any other name.
    #[doc(alias = "triton_to_np_dtype")]
    pub fn from_triton_name(name: &str) -> Result<Self> {
        match Self::ALL.iter().find(|dtype| dtype.triton_name() == Some(name)) {
            Some(dtype) => Ok(*dtype),
            None => {
                let known: Vec<_> = Self::ALL.iter().filter_map(|d| d.triton_name()).collect();
                fail!(InvalidInput, "{name:?} is not one of Triton's types: {}", known.join(", "))
            }
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_triton_type_has_its_size() {
        let sizes = [
            ("BOOL", 1),
            ("INT8", 1),
            ("INT16", 2),
            ("INT32", 4),
            ("INT64", 8),
            ("UINT8", 1),
            ("UINT16", 2),
            ("UINT32", 4),
            ("UINT64", 8),
            ("FP16", 2),
            ("BF16", 2),
            ("FP32", 4),
            ("FP64", 8),
        ];
        for (name, size) in sizes {
            assert_eq!(DType::from_triton_name(name).unwrap().size_in_bytes(), Some(size));
        }
        assert_eq!(DType::from_triton_name("BYTES").unwrap().size_in_bytes(), None);
        assert!(DType::from_triton_name("FLOAT").unwrap_err().to_string().contains("FP32"));
    }

    #[test]
    fn rust_types_map_to_their_names() {
        assert_eq!(f16::DTYPE.triton_name(), Some("FP16"));
        assert_eq!(bf16::DTYPE.triton_name(), Some("BF16"));
        assert_eq!(<Complex<f32>>::DTYPE.to_string(), "complex64");
        assert_eq!(F8E4M3FN::DTYPE.triton_name(), None);
    }
}
