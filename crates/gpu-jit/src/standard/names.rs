//! Which standard header declares a name, for the remedy in an error about an undefined one.

/// Each header, and the macros, types and functions that it declares, without `std::`.
const NAMES: &[(&str, &str)] = &[
    ("stddef.h", "byte nullptr_t offsetof ptrdiff_t size_t to_integer"),
    ("sys/types.h", "ssize_t uint ulong ushort"),
    (
        "limits.h",
        "CHAR_BIT CHAR_MAX CHAR_MIN INT_MAX INT_MIN LLONG_MAX LLONG_MIN LONG_MAX LONG_MIN \
         SCHAR_MAX SCHAR_MIN SHRT_MAX SHRT_MIN UCHAR_MAX UINT_MAX ULLONG_MAX ULONG_MAX USHRT_MAX",
    ),
    (
        "float.h",
        "DBL_DECIMAL_DIG DBL_DIG DBL_EPSILON DBL_MANT_DIG DBL_MAX DBL_MAX_10_EXP DBL_MAX_EXP \
         DBL_MIN DBL_MIN_10_EXP DBL_MIN_EXP DBL_TRUE_MIN FLT_DECIMAL_DIG FLT_DIG FLT_EPSILON \
         FLT_MANT_DIG FLT_MAX FLT_MAX_10_EXP FLT_MAX_EXP FLT_MIN FLT_MIN_10_EXP FLT_MIN_EXP \
         FLT_RADIX FLT_TRUE_MIN",
    ),
    (
        "stdint.h",
        "INT16_C INT16_MAX INT16_MIN INT32_C INT32_MAX INT32_MIN INT64_C INT64_MAX INT64_MIN \
         INT8_C INT8_MAX INT8_MIN INTPTR_MAX INTPTR_MIN SIZE_MAX UINT16_C UINT16_MAX UINT32_C \
         UINT32_MAX UINT64_C UINT64_MAX UINT8_C UINT8_MAX UINTPTR_MAX int16_t int32_t int64_t \
         int8_t int_fast16_t int_fast32_t int_fast64_t int_fast8_t int_least16_t int_least32_t \
         int_least64_t int_least8_t intmax_t intptr_t uint16_t uint32_t uint64_t uint8_t \
         uint_fast16_t uint_fast32_t uint_fast64_t uint_fast8_t uint_least16_t uint_least32_t \
         uint_least64_t uint_least8_t uintmax_t uintptr_t",
    ),
    (
        "inttypes.h",
        "PRIX16 PRIX32 PRIX64 PRIX8 PRIXPTR PRId16 PRId32 PRId64 PRId8 PRIdPTR PRIi16 PRIi32 \
         PRIi64 PRIi8 PRIiPTR PRIu16 PRIu32 PRIu64 PRIu8 PRIuPTR PRIx16 PRIx32 PRIx64 PRIx8 \
         PRIxPTR",
    ),
    ("stdio.h", "printf"),
    ("stdlib.h", "EXIT_FAILURE EXIT_SUCCESS abs free labs llabs malloc"),
    ("string.h", "memcpy memset"),
    (
        "limits",
        "float_round_style numeric_limits round_indeterminate round_to_nearest \
         round_toward_infinity round_toward_neg_infinity round_toward_zero",
    ),
    (
        "math.h",
        "HUGE_VAL HUGE_VALF INFINITY M_1_PI M_2_PI M_2_SQRTPI M_E M_LN10 M_LN2 M_LOG10E M_LOG2E \
         M_PI M_PI_2 M_PI_4 M_SQRT1_2 M_SQRT2 NAN acos acosh asin asinh atan atan2 atanh cbrt \
         ceil copysign cos cosh double_t erf erfc exp exp2 expm1 fabs fdim float_t floor fma fmaf \
         fmax fmin fmod frexp frexpf hypot ilogb isfinite isinf isnan ldexp ldexpf lgamma llrint \
         llround log log10 log1p log2 logb lrint lround modf modff nan nanf nearbyint nextafter \
         pow remainder remquo remquof rint round scalbln scalblnf scalbn scalbnf signbit sin sinh \
         sqrt tan tanh tgamma trunc",
    ),
    ("algorithm", "clamp max min"),
    (
        "type_traits",
        "add_const add_const_t add_cv add_cv_t add_lvalue_reference add_lvalue_reference_t \
         add_pointer add_pointer_t add_rvalue_reference add_rvalue_reference_t add_volatile \
         add_volatile_t aligned_storage aligned_storage_t alignment_of alignment_of_v \
         bool_constant common_type common_type_t conditional conditional_t conjunction \
         conjunction_v decay decay_t declval disjunction disjunction_v enable_if enable_if_t \
         extent extent_v false_type has_unique_object_representations \
         has_unique_object_representations_v has_virtual_destructor has_virtual_destructor_v \
         integral_constant invoke_result invoke_result_t is_abstract is_abstract_v is_aggregate \
         is_aggregate_v is_arithmetic is_arithmetic_v is_array is_array_v is_assignable \
         is_assignable_v is_base_of is_base_of_v is_class is_class_v is_compound is_compound_v \
         is_const is_const_v is_constructible is_constructible_v is_convertible is_convertible_v \
         is_copy_assignable is_copy_assignable_v is_copy_constructible is_copy_constructible_v \
         is_default_constructible is_default_constructible_v is_destructible is_destructible_v \
         is_empty is_empty_v is_enum is_enum_v is_final is_final_v is_floating_point \
         is_floating_point_v is_function is_function_v is_fundamental is_fundamental_v \
         is_integral is_integral_v is_invocable is_invocable_r is_invocable_r_v is_invocable_v \
         is_lvalue_reference is_lvalue_reference_v is_member_function_pointer \
         is_member_function_pointer_v is_member_object_pointer is_member_object_pointer_v \
         is_member_pointer is_member_pointer_v is_move_assignable is_move_assignable_v \
         is_move_constructible is_move_constructible_v is_nothrow_assignable \
         is_nothrow_assignable_v is_nothrow_constructible is_nothrow_constructible_v \
         is_nothrow_copy_assignable is_nothrow_copy_assignable_v is_nothrow_copy_constructible \
         is_nothrow_copy_constructible_v is_nothrow_default_constructible \
         is_nothrow_default_constructible_v is_nothrow_destructible is_nothrow_destructible_v \
         is_nothrow_move_assignable is_nothrow_move_assignable_v is_nothrow_move_constructible \
         is_nothrow_move_constructible_v is_null_pointer is_null_pointer_v is_object is_object_v \
         is_pod is_pod_v is_pointer is_pointer_v is_polymorphic is_polymorphic_v is_reference \
         is_reference_v is_rvalue_reference is_rvalue_reference_v is_same is_same_v is_scalar \
         is_scalar_v is_signed is_signed_v is_standard_layout is_standard_layout_v is_trivial \
         is_trivial_v is_trivially_assignable is_trivially_assignable_v \
         is_trivially_constructible is_trivially_constructible_v is_trivially_copy_assignable \
         is_trivially_copy_assignable_v is_trivially_copy_constructible \
         is_trivially_copy_constructible_v is_trivially_copyable is_trivially_copyable_v \
         is_trivially_default_constructible is_trivially_default_constructible_v \
         is_trivially_destructible is_trivially_destructible_v is_trivially_move_assignable \
         is_trivially_move_assignable_v is_trivially_move_constructible \
         is_trivially_move_constructible_v is_union is_union_v is_unsigned is_unsigned_v is_void \
         is_void_v is_volatile is_volatile_v make_signed make_signed_t make_unsigned \
         make_unsigned_t negation negation_v rank rank_v remove_all_extents remove_all_extents_t \
         remove_const remove_const_t remove_cv remove_cv_t remove_cvref remove_cvref_t \
         remove_extent remove_extent_t remove_pointer remove_pointer_t remove_reference \
         remove_reference_t remove_volatile remove_volatile_t true_type type_identity \
         type_identity_t underlying_type underlying_type_t void_t",
    ),
    (
        "utility",
        "as_const exchange get index_sequence index_sequence_for integer_sequence \
         make_index_sequence make_integer_sequence make_pair pair swap",
    ),
    ("array", "array"),
    (
        "functional",
        "bit_and bit_not bit_or bit_xor divides equal_to greater greater_equal less less_equal \
         logical_and logical_not logical_or minus modulus multiplies negate not_equal_to plus",
    ),
    (
        "tuple",
        "apply forward_as_tuple ignore make_tuple tie tuple tuple_cat tuple_element_t \
         tuple_size_v",
    ),
];

/// The header to include for a name such as `INFINITY` or `uint32_t`.
pub(crate) fn declaring(name: &str) -> Option<&'static str> {
    let declares = |names: &str| names.split(' ').any(|it| it == name);
    NAMES.iter().find(|(_, names)| declares(names)).map(|(header, _)| *header)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::standard::HEADERS;

    #[test]
    fn names_lead_to_their_headers() {
        for (header, names) in [
            ("math.h", "INFINITY M_PI sqrt isnan"),
            ("stdint.h", "uint32_t uintptr_t UINT64_MAX"),
            ("limits.h", "INT_MAX UINT_MAX CHAR_BIT"),
            ("float.h", "FLT_MAX"),
            ("stddef.h", "size_t offsetof"),
            ("sys/types.h", "uint"),
            ("limits", "numeric_limits"),
            ("type_traits", "is_same is_same_v enable_if_t is_integral_v"),
            ("algorithm", "max"),
        ] {
            names.split(' ').for_each(|name| assert_eq!(declaring(name), Some(header), "{name}"));
        }
        assert_eq!(["", "x", "name", "TILE_MAX", "value", "type"].map(declaring), [None; 6]);
    }

    #[test]
    fn each_name_is_under_one_header_whose_text_has_it() {
        for (header, names) in NAMES {
            let (_, text) = HEADERS.iter().find(|(it, _)| it == header).expect(header);
            let words = Vec::from_iter(text.split(|c: char| !c.is_alphanumeric() && c != '_'));
            for name in names.split(' ') {
                assert_eq!(declaring(name), Some(*header), "{name} is listed twice");
                // Macros paste the traits' `_v` and `_t`, and libcu++ defines the integers' limits.
                let stem = name.strip_suffix("_v").or(name.strip_suffix("_t")).unwrap_or(name);
                let is_limit =
                    ["limits.h", "stdint.h"].contains(header) && name == name.to_uppercase();
                assert!(is_limit || words.contains(&name) || words.contains(&stem), "{name}");
            }
        }
    }
}
