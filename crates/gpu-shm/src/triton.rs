//! The parts of Triton's HTTP requests that describe regions. Serialise and send them with any client.
//!
//! The protocol carries no event, so a write must be complete before the request is sent.
//! Servers since April 2026 need `--allow-client-shm=true`.
#![forbid(unsafe_code)]

use gpu_core::Result;
use serde::Serialize;

use crate::internal::RegionViewExt;
use crate::{Region, RegionView, SystemRegion};

/// The request that registers a region with a server. It serialises as that request's body.
///
/// ```
/// let key = format!("/registered-{}", std::process::id());
/// let registration = gpu_shm::SystemRegion::create_new("inputs", &key, 4096)?.registration();
/// assert_eq!(registration.register_path(), "/v2/systemsharedmemory/region/inputs/register");
/// let body = serde_json::json!({"key": key, "offset": 0, "byte_size": 4096});
/// assert_eq!(serde_json::json!(registration), body);
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Clone, Debug, Serialize)]
pub struct Registration {
    #[serde(skip)]
    name: String,
    #[serde(flatten)]
    memory: Memory,
    byte_size: usize,
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
enum Memory {
    Cuda { raw_handle: RawHandle, device_id: usize },
    System { key: String, offset: usize },
}

#[derive(Clone, Debug, Serialize)]
struct RawHandle {
    b64: String,
}

impl Registration {
    /// Sets the device's ordinal in the server, if that differs from this process's.
    #[must_use]
    pub fn server_device(mut self, ordinal: usize) -> Self {
        if let Memory::Cuda { device_id, .. } = &mut self.memory {
            *device_id = ordinal;
        }
        self
    }

    /// The `byte_size` to register over gRPC. A system region's `offset` is always 0 there.
    pub fn byte_size(&self) -> usize {
        self.byte_size
    }

    /// The path to `POST` this to, such as `/v2/cudasharedmemory/region/inputs/register`.
    pub fn register_path(&self) -> String {
        self.path("register")
    }

    /// The path to `POST` an empty body to, before the region is dropped.
    pub fn unregister_path(&self) -> String {
        self.path("unregister")
    }

    fn path(&self, action: &str) -> String {
        let kind = if matches!(self.memory, Memory::Cuda { .. }) { "cuda" } else { "system" };
        format!("/v2/{kind}sharedmemory/region/{}/{action}", self.name)
    }
}

/// The `parameters` of an input or output tensor that lies in a region.
///
/// ```
/// let key = format!("/requests-{}", std::process::id());
/// let region = gpu_shm::SystemRegion::create_new("inputs", &key, 4096)?;
/// let (_first, second) = (region.take_slot(256)?, region.take_slot(256)?);
/// // 16 bytes from byte 8 of the second slot on.
/// assert_eq!(region.parameters(&second, 8, 16)?.shared_memory_offset, 264);
/// # Ok::<(), gpu_shm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Parameters {
    /// The region's name.
    pub shared_memory_region: String,
    /// Where the tensor starts in what was registered.
    pub shared_memory_offset: usize,
    /// The tensor's size, or for an output the room for it.
    pub shared_memory_byte_size: usize,
}

macro_rules! registrable {
    ($type:ty, |$region:ident| $memory:expr, $skipped:expr) => {
        impl $type {
            /// The request that registers the region with a Triton server.
            #[doc(alias = "register_cuda_shared_memory", alias = "register_system_shared_memory")]
            pub fn registration(&self) -> Registration {
                let $region = self;
                Registration {
                    name: self.name().into(),
                    memory: $memory,
                    byte_size: $skipped + self.view.range.end,
                }
            }

            /// The parameters of a tensor of `size` bytes at `offset` of `view`, which is this
            /// region or one of its slots.
            ///
            /// # Errors
            /// `InvalidInput` for another region's view; `OutOfBounds` past the view's end.
            #[doc(alias = "set_shared_memory")]
            pub fn parameters(
                &self,
                view: &RegionView,
                offset: usize,
                size: usize,
            ) -> Result<Parameters> {
                let $region = self;
                $region.view.check_contains(view)?;
                Ok(Parameters {
                    shared_memory_region: self.name().into(),
                    shared_memory_offset: $skipped + view.locate(offset, size)?,
                    shared_memory_byte_size: size,
                })
            }
        }
    };
}

registrable!(
    Region,
    |region| Memory::Cuda {
        raw_handle: RawHandle { b64: region.handle().to_base64() },
        device_id: region.device_ordinal(),
    },
    0
);
// Always from the key's start: given another offset, Triton 2.51 reports success and leaves the
// outputs unwritten.
registrable!(
    SystemRegion,
    |region| Memory::System { key: region.key().into(), offset: 0 },
    region.mapped_from
);
