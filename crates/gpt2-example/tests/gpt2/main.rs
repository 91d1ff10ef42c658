//! The tests of the GPT-2 example.

mod inputs;
mod logits;

test_kit::suite!(inputs, logits);
