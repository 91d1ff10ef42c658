//! The properties and features that a device can be asked about.

use crate::driver::types::*;

/// Enums whose values are those of `CUdevice_attribute`.
macro_rules! device_attributes {
    ($(
        $(#[$doc:meta])*
        pub enum $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $constant:ident,)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* $variant = $constant.raw() as isize,)*
        }

        impl $name {
            pub(crate) fn constant(self) -> CUdevice_attribute {
                match self { $(Self::$variant => $constant,)* }
            }
        }
    )*};
}

device_attributes! {
    /// A numeric property of a device, for [`Device::attribute`](crate::Device::attribute).
    pub enum Attribute {
        /// The most threads that a block can have.
        MaxThreadsPerBlock = CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        /// The number of threads in a warp.
        WarpSize = CU_DEVICE_ATTRIBUTE_WARP_SIZE,
        /// The number of streaming multiprocessors.
        MultiprocessorCount = CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        /// The size of the L2 cache, in bytes.
        L2CacheSize = CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
        /// The most threads that can be resident on one multiprocessor.
        MaxThreadsPerMultiprocessor = CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR,
        /// The number of copy engines.
        AsyncEngineCount = CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT,
        /// The shared memory of one multiprocessor, in bytes.
        MaxSharedMemoryPerMultiprocessor = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
        /// The most bytes of shared memory, static and dynamic, that a block can ask for.
        MaxSharedMemoryPerBlockOptIn = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
    }

    /// A feature that a device may have, for [`Device::supports`](crate::Device::supports).
    pub enum Capability {
        /// Host and device share one address space.
        UnifiedAddressing = CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING,
        /// Memory that migrates between host and device.
        ManagedMemory = CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY,
        /// Launches whose blocks can synchronise with each other.
        CooperativeLaunch = CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH,
        /// The device reaches pageable memory through the host's page tables, as on GH200.
        CoherentHostMemory = CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
        /// Reserving addresses and mapping pages to them.
        VirtualMemory = CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
        /// Sharing memory as a file descriptor.
        FileDescriptorSharing = CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
        /// Mapped pages that a network card can reach through GPUDirect RDMA.
        GpuDirectRdma = CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
        /// The driver's stream-ordered allocator.
        AsyncAllocation = CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
        /// Thread block clusters.
        ClusterLaunch = CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH,
    }
}
