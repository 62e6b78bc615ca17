//! The sink that keeps nothing, for measuring a query.

use serde_json::Value;

use super::{Prepared, Sink};
use crate::delta::Delta;
use crate::error::Result;

pub struct Blackhole;

impl Sink for Blackhole {
    fn recover(&mut self, _snapshot: u64, _saved: Option<&Value>) -> Result<()> {
        Ok(())
    }

    fn write(&mut self, delta: &Delta) -> Result<()> {
        std::hint::black_box(delta);
        Ok(())
    }

    fn prepare(&mut self, _snapshot: u64, _closing: bool) -> Result<Box<dyn Prepared>> {
        Ok(Box::new(Self))
    }

    fn share(&mut self) -> Result<Option<String>> {
        Ok(Some(String::new()))
    }
}

impl Prepared for Blackhole {
    fn persist(&mut self) -> Result<Value> {
        Ok(Value::Null)
    }

    fn commit(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
