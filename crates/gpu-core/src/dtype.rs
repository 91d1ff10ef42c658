//! Element types, and the Rust types that stand for them.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};
use half::{bf16, f16};
use num_complex::Complex;

use crate::{F8E4M3, F8E5M2, Result, fail};

/// A type that device memory can hold: any [`bytemuck::Pod`] type, yours too, and types such as
/// `bool` whose bits are checked on the way to the host.
pub trait DeviceCopy: NoUninit + CheckedBitPattern + Send + Sync {}

impl<T: NoUninit + CheckedBitPattern + Send + Sync> DeviceCopy for T {}

/// A Rust type that has a [`DType`].
pub trait Element: DeviceCopy + Zeroable + sealed::Sealed {
    /// The type's name at run time.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident $(($rust:ty))?, $name:literal, $triton:expr;)*) => {
        /// The type of a tensor's elements.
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

            /// Bytes in one element, unless that varies.
            pub const fn size_in_bytes(self) -> Option<usize> {
                match self {
                    $($(Self::$variant => Some(size_of::<$rust>()),)?)*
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
    F8E4M3(F8E4M3), "float8_e4m3fn", None;
    F8E5M2(F8E5M2), "float8_e5m2", None;
    /// Triton's byte strings: each element is a little-endian `u32` length, then its bytes.
    Bytes, "bytes", Some("BYTES");
}

impl DType {
    /// The type that Triton's protocol calls `name`, such as `FP32`.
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
        assert_eq!(F8E4M3::DTYPE.triton_name(), None);
    }
}
