//! How one element is stored, and what DLPack calls that.
#![forbid(unsafe_code)]

use std::fmt;

use dlpark::ffi::{DLDataType, DLDataTypeCode};
use gpu_core::{DType, Element, Result, fail};

/// An element type that DLPack can carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    pub dtype: DType,
    pub raw: DLDataType,
    /// Whether an element whose bits are not a whole number of bytes is padded to whole bytes.
    pub is_padded: bool,
}

macro_rules! codes {
    ($($code:ident: $($dtype:ident $bits:literal),+;)*) => {
        #[inline]
        fn code_of(dtype: DType) -> Option<(DLDataTypeCode, u8)> {
            match dtype {
                $($(DType::$dtype => Some((DLDataTypeCode::$code, $bits)),)+)*
                _ => None,
            }
        }

        #[inline]
        fn dtype_of(raw: DLDataType) -> Option<DType> {
            match (raw.code, raw.bits) {
                $($((DLDataTypeCode::$code, $bits) => Some(DType::$dtype),)+)*
                _ => None,
            }
        }
    };
}

codes! {
    BOOL: Bool 8;
    INT: I4 4, I8 8, I16 16, I32 32, I64 64;
    UINT: U4 4, U8 8, U16 16, U32 32, U64 64;
    FLOAT: F16 16, F32 32, F64 64;
    BFLOAT: BF16 16;
    COMPLEX: Complex32 32, Complex64 64, Complex128 128;
    FLOAT8_E3M4: F8E3M4 8;
    FLOAT8_E4M3: F8E4M3 8;
    FLOAT8_E4M3B11FNUZ: F8E4M3B11FNUZ 8;
    FLOAT8_E4M3FN: F8E4M3FN 8;
    FLOAT8_E4M3FNUZ: F8E4M3FNUZ 8;
    FLOAT8_E5M2: F8E5M2 8;
    FLOAT8_E5M2FNUZ: F8E5M2FNUZ 8;
    FLOAT8_E8M0FNU: F8E8M0FNU 8;
    FLOAT6_E2M3FN: F6E2M3FN 6;
    FLOAT6_E3M2FN: F6E3M2FN 6;
    FLOAT4_E2M1FN: F4E2M1FN 4;
}

impl Format {
    pub(crate) fn new(dtype: DType) -> Result<Self> {
        let Some((code, bits)) = code_of(dtype) else {
            fail!(
                Unsupported,
                "DLPack has no type for Triton's BYTES, whose elements vary in size; \
                 read them with `read_byte_strings`"
            );
        };
        Ok(Self { dtype, raw: DLDataType { code, bits, lanes: 1 }, is_padded: false })
    }

    pub(crate) fn of<T: Element>() -> Self {
        Self::new(T::DTYPE).expect("a test shows that only BYTES has no code")
    }

    #[inline]
    pub(crate) fn from_dlpack(raw: DLDataType, is_padded: bool) -> Result<Self> {
        let DLDataType { code: DLDataTypeCode(code), bits, lanes } = raw;
        match dtype_of(raw).filter(|_| lanes > 0) {
            Some(dtype) => {
                let is_padded =
                    is_padded && !(usize::from(bits) * usize::from(lanes)).is_multiple_of(8);
                Ok(Self { dtype, raw, is_padded })
            }
            None => {
                fail!(Unsupported, "`dtype` is unknown: code {code}, {bits} bits, {lanes} lanes")
            }
        }
    }

    #[inline]
    fn bits(self) -> usize {
        let bits = usize::from(self.raw.bits) * usize::from(self.raw.lanes);
        if self.is_padded { bits.next_multiple_of(8) } else { bits }
    }

    /// The bytes of one element, unless elements share bytes.
    #[inline]
    pub(crate) fn size(self) -> Option<usize> {
        self.bits().is_multiple_of(8).then(|| self.bits() / 8)
    }

    /// The bytes of `count` elements in a row, unless that is more than a pointer can span.
    #[inline]
    pub(crate) fn size_of(self, count: usize) -> Option<usize> {
        isize::try_from((count as u128 * self.bits() as u128).div_ceil(8))
            .ok()
            .map(isize::unsigned_abs)
    }

    /// The alignment in bytes. It is as in C, where a complex number is aligned like its parts.
    #[inline]
    pub(crate) fn alignment(self) -> usize {
        let part = self.raw.bits >> u8::from(self.raw.code == DLDataTypeCode::COMPLEX);
        usize::from(part / 8).max(1)
    }

    pub(crate) fn check_is<T: Element>(self) -> Result<()> {
        if self != Self::of::<T>() {
            fail!(InvalidInput, "the tensor's elements are {self}, not {}", T::DTYPE);
        }
        Ok(())
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.raw.lanes {
            1 => write!(f, "{}", self.dtype),
            lanes => write!(f, "{}_x{lanes}", self.dtype),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_but_bytes_has_a_code_of_its_size() {
        for &dtype in DType::ALL.iter().filter(|dtype| **dtype != DType::Bytes) {
            let format = Format::new(dtype).unwrap();
            assert_eq!(Some(format.bits()), dtype.size_in_bits());
            assert_eq!(Format::from_dlpack(format.raw, false).unwrap(), format);
        }
    }
}
